"""What the runner needs of vLLM. Made for the 310P, and shared by every device."""
