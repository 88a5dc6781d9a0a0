"""Runs models on the Ascend 310P."""
