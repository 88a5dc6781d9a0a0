"""Holds the models whose code in vLLM runs on no device of ours."""
