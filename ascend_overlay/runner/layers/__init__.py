"""Runs vLLM's layers on the device's kernels."""
