"""The `ascend-overlay` command."""
