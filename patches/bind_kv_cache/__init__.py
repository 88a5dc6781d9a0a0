"""Patches how vLLM hands each layer its cache."""
