"""Checkpoints quantized by ModelSlim."""
