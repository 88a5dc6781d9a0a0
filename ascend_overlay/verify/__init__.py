"""Runs a user's model on the device and on the host, and compares them layer by layer."""
