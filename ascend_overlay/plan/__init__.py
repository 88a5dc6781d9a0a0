"""Tells whether a `vllm serve` command line would start on a chip, and what it would get."""
