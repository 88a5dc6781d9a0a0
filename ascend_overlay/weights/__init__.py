"""Checkpoints quantized by Huawei's ModelSlim. docs/quantization.md describes what is read."""
