"""Compares kernels with their references, on the device in use."""
