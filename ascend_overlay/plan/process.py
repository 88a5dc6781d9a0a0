"""Tells the patches whether this process makes a plan, and so will never serve."""

is_planning = False
