"""KV connectors on Mooncake, and what the scheduler lacks for them."""
