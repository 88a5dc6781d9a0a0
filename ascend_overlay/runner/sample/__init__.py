"""Samples tokens, on the card where a request allows it."""
