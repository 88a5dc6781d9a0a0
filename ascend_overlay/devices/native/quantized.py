"""Products with int8 and int4 weights, and an int8 cache, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import Pair, QuantParams, QuantWeight
from ascend_overlay.devices.native.moe import for_each_expert

_PIECE = 2**20  # weights widened at a time, so that a float copy of a matrix never exists
_SMALLEST_STEP = 1e-30  # for a row of zeros


def to_int8(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return (x.float() / scale + offset).round_().clamp_(-128, 127).to(torch.int8)


def from_int8(x: Tensor, steps: QuantParams, dtype: torch.dtype) -> Tensor:
    return (x - steps.offset).mul_(steps.scale).to(dtype)


def by_token(x: Tensor) -> Pair:
    """Each row in int8, and its step. A row that is not finite gets a step that is not."""
    wide = x.float()
    step = wide.abs().amax(1, keepdim=True).div_(127).clamp_(min=_SMALLEST_STEP)
    return (wide / step).round_().to(torch.int8), step


def unpack(packed: Tensor) -> Tensor:
    """Each byte holds an even row in its low half, and the next one in its high half."""
    return torch.stack(((packed << 4) >> 4, packed >> 4), 1).flatten(0, 1)


def propagate_non_finite(x: Tensor, out: Tensor) -> Tensor:
    """A fixed range would clamp an overflow into plausible numbers. This leaves its row NaN."""
    return out.add_(x.sum(1, keepdim=True, dtype=torch.float32).mul_(0).to(out.dtype))


def static(x: Tensor, matrix: QuantWeight) -> Tensor:
    assert matrix.input_scale is not None
    assert matrix.input_offset is not None
    assert matrix.int_bias is not None
    sums = _product(to_int8(x, matrix.input_scale, matrix.input_offset), matrix.weight)
    return propagate_non_finite(x, ((sums + matrix.int_bias) * matrix.scale).to(x.dtype))


def dynamic(x: Tensor, matrix: QuantWeight) -> Tensor:
    rounded, step = by_token(x)
    return (_product(rounded, matrix.weight) * matrix.scale * step).to(x.dtype)


def weight_only(x: Tensor, matrix: QuantWeight) -> Tensor:
    return (_product(x, matrix.weight) * matrix.scale).to(x.dtype)


def unpacking(
    apply: Callable[[Tensor, QuantWeight], Tensor], x: Tensor, matrix: QuantWeight
) -> Tensor:
    """Int4 weights stay packed, and become int8 for the length of a call."""
    return apply(x, matrix._replace(weight=unpack(matrix.weight)))


def dynamic_experts(matrices: QuantWeight, rows: Tensor, ends: Tensor) -> Tensor:
    def apply(expert: int, part: Tensor) -> Tensor:
        return dynamic(part, QuantWeight(matrices.weight[expert], matrices.scale[expert]))

    return for_each_expert(apply, matrices.scale.shape[1], rows, ends)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    wide, pieces = x.float(), weight.split(max(_PIECE // weight.shape[1], 1))
    return torch.cat([wide @ piece.float().T for piece in pieces], 1)
