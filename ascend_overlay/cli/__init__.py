"""Implements the `ascend-overlay` command."""
