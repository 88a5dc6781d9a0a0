"""Holds the only code that changes the state of vLLM's Scheduler."""
