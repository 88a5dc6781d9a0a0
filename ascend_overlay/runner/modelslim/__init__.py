"""Connects ModelSlim checkpoints to vLLM's quantization config and model loader."""
