"""Serve on Ascend NPUs with an unmodified vLLM."""

# Imported at interpreter start-up when the overlay is on, so it imports nothing.
__version__ = "0.1.0"
