"""Implements torch_npu's fused operators from their documented contracts.

Parameters have torch_npu's names and order. Sums are in float32, rounded once at the end. To add an
operator, decorate a function in any module here with `kernel_registry.kernel`.
"""
