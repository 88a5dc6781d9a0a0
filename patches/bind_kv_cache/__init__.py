"""Handing each layer its cache."""
