"""Patches vLLM to take a KV cache that is several tensors a layer."""
