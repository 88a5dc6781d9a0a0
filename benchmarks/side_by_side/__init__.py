"""Times the host's part of a step beside vllm-ascend's, on the real torch_npu with no card."""
