"""Lets torch-npu load beside a CUDA build of torch. Imports neither torch nor vLLM."""
