"""The HTTP front of prefillers and decoders. It imports neither torch nor vLLM."""
