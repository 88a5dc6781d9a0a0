"""Decides from source which vLLM releases the overlay runs on. Imports neither torch nor vLLM."""
