"""Moves KV caches between servers over Mooncake. Patches register the connectors by name."""
