"""A KV cache that is several tensors a layer."""
