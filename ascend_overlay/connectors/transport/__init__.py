"""What carries bytes and messages between processes."""
