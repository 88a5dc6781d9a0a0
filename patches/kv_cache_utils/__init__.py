"""A KV cache whose K and V are separate tensors."""
