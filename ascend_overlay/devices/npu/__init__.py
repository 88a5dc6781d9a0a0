"""The Ascend chips. All modules here but `detection` import torch_npu."""
