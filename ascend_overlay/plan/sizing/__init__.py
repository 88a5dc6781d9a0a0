"""Starts a model with no card and no weights, on the simulator's shapes, and reports its sizes."""
