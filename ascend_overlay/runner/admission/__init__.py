"""Admits a model by its layers, and by the options that vLLM gives them."""
