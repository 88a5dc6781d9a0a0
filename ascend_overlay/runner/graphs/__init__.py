"""Replays decode steps, from graphs on a card and from a trace on the host."""
