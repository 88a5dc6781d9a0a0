"""Runs models on the Ascend A2 and A3."""
