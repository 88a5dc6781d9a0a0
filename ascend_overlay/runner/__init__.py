"""The platform, worker and model runner that vLLM is given."""
