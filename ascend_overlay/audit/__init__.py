"""Finds what a vLLM release does to the patches. Imports neither torch nor vLLM."""
