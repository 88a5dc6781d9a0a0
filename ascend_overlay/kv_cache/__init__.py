"""The KV cache as separate K and V tensors for each layer."""
