"""torch_npu's fused operators, written from their documented contracts.

Parameters have torch_npu's names and order. Sums are in float32, rounded once at the end.
"""
