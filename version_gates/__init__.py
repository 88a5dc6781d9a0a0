"""Which vLLM releases the overlay runs on. Reads source; imports neither torch nor vLLM."""
