"""Implements torch's own (aten) operators on the simulated device."""
