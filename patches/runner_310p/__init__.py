"""Patches what the runner needs of vLLM, on every device. The name is from the first chip."""
