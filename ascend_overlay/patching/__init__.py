"""The Patch record, the index and applying. Imports neither torch nor vLLM."""
