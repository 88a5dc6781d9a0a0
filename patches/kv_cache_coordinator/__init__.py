"""Patches faults in how the scheduler counts and finds blocks, on any device."""
