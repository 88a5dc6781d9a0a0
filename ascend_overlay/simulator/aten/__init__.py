"""torch's own operators on the simulated device."""
