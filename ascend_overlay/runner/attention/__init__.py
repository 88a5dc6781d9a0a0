"""Holds the attention backends, one for each kind of layer that has a cache."""
