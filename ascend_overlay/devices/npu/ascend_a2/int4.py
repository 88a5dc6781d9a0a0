"""Lays int4 weights out as the A2's and A3's matmuls read them, and multiplies by them packed."""

from typing import NamedTuple

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native.moe import Groups
from ascend_overlay.devices.native.quantized import Rows, unpack
from ascend_overlay.devices.npu.moe import grouped_matmul
from ascend_overlay.devices.npu.quantized import encode_scale, quantize_by_token

PER_INT32 = 8
MAX_GROUPED_INPUTS = 18432  # of the grouped matmul
GROUP_SIZE = 256  # inputs that share a scale; the only size that the operators take


class PackedWeight(NamedTuple):
    """Holds one int4 matrix, or one for each expert along a first dimension."""

    weight: Tensor  # int32 [inputs, outputs / 8], with the first output in the lowest bits
    scale: Tensor  # encoded, [groups, outputs]
    # The kernels split an int8 input x into two int4s, which stand for x - 8. So this is added to
    # the product: 8 times the sum of each output's weights, in float32.
    correction: Tensor
    num_outputs: int


def pack(matrix: QuantWeight, *, by_group: bool) -> PackedWeight:
    """Lay out a checkpoint's weight. `by_group` repeats each output's scale for every group.

    A checkpoint's byte holds two outputs, so four neighbours in its transpose are the int32 that
    `npu_convert_weight_to_int4pack` would make. That operator packs on the host, from a copy that
    is eight times as large.
    """
    *experts, _, num_inputs = matrix.weight.shape
    num_outputs = matrix.scale.shape[-1]
    one_by_one = matrix.weight if experts else [matrix.weight]  # to keep the widened copy small
    sums = torch.stack([unpack(each).sum(1, dtype=torch.float32) for each in one_by_one])
    num_groups = num_inputs // GROUP_SIZE if by_group else 1
    return PackedWeight(
        weight=matrix.weight.mT.contiguous().view(torch.int32),
        scale=encode_scale(matrix.scale.unsqueeze(-2).expand(*experts, num_groups, num_outputs)),
        correction=8 * sums.view_as(matrix.scale) * matrix.scale,
        num_outputs=num_outputs,
    )


def pack_groups(stacked: QuantWeight) -> PackedWeight:
    """Lay out experts' symmetric weights that have a scale for each group."""
    num_groups = stacked.scale.shape[-1]
    sums = [
        unpack(each).unflatten(1, (num_groups, -1)).sum(2, dtype=torch.float32)
        for each in stacked.weight
    ]
    return PackedWeight(
        weight=stacked.weight.mT.contiguous().view(torch.int32),
        scale=encode_scale(stacked.scale.mT.contiguous()),
        correction=8 * (torch.stack(sums) * stacked.scale).sum(2),
        num_outputs=stacked.scale.shape[1],
    )


def grouped_product(packed: PackedWeight, x: Rows, groups: Groups) -> Tensor:
    """Multiply each expert's rows by its matrix."""
    rows = quantize_by_token(x)
    return grouped_matmul(
        rows.values,
        packed.weight,
        Groups(groups.counts, cumulative=False),  # it would take ends for counts
        bias=[packed.correction],
        scale=[packed.scale],
        per_token_scale=[rows.scale],
        output_dtype=x.dtype,
    )
