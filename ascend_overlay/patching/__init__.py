"""Declares, indexes and applies patches. Imports neither torch nor vLLM."""
