"""Runs models on the host."""
