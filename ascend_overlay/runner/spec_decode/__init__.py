"""Decodes speculatively: a drafter proposes tokens, and the next step verifies them."""
