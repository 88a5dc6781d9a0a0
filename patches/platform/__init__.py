"""Getting vLLM to start on our platform."""
