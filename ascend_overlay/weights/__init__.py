"""Reads quantized checkpoints. docs/quantization.md describes the formats."""
