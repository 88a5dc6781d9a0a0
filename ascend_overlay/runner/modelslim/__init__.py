"""Connects quantized checkpoints of every format to vLLM's quantization config and loader."""
