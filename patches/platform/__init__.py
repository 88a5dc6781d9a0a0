"""Patches vLLM so that it starts on our platform."""
