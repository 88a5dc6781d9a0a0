"""A prefix cache that servers share, on Mooncake Store."""
