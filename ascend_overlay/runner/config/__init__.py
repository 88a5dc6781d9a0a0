"""Fits vLLM's configuration and requests to the device, in the front end."""
