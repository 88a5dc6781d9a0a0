"""Serves LoRA adapters: the engine knows each by its content, and the workers apply them."""
