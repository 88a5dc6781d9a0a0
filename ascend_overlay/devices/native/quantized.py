"""Computes products with int8 and int4 weights, and converts an int8 cache, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import Pair, QuantParams, QuantWeight
from ascend_overlay.devices.native.moe import for_each_expert

_PIECE = 2**20  # weights widened at a time, so that a float copy of a matrix never exists
_SMALLEST_SCALE = 1e-30  # for a row of zeros


def to_int8(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return (x.float() / scale + offset).round_().clamp_(-128, 127).to(torch.int8)


def from_int8(x: Tensor, scales: QuantParams, dtype: torch.dtype) -> Tensor:
    return (x - scales.offset).mul_(scales.scale).to(dtype)


def by_token(x: Tensor) -> Pair:
    """Return each row in int8, and its scale, which is not finite if the row is not."""
    wide = x.float()
    scale = wide.abs().amax(1, keepdim=True).div_(127).clamp_(min=_SMALLEST_SCALE)
    return (wide / scale).round_().to(torch.int8), scale


def unpack(packed: Tensor) -> Tensor:
    """Widen int4 to int8. A byte holds an even row in its low half, and the next in its high."""
    return torch.stack(((packed << 4) >> 4, packed >> 4), 1).flatten(0, 1)


def propagate_non_finite(x: Tensor, out: Tensor) -> Tensor:
    """Make a row of `out` NaN if that of `x` is not finite, which a fixed range would clamp."""
    return out.add_(x.sum(1, keepdim=True, dtype=torch.float32).mul_(0).to(out.dtype))


def static(x: Tensor, matrix: QuantWeight) -> Tensor:
    assert matrix.input_scale is not None
    assert matrix.input_offset is not None
    assert matrix.int_bias is not None
    sums = _product(to_int8(x, matrix.input_scale, matrix.input_offset), matrix.weight)
    return propagate_non_finite(x, ((sums + matrix.int_bias) * matrix.scale).to(x.dtype))


def dynamic(x: Tensor, matrix: QuantWeight) -> Tensor:
    rounded, scale = by_token(x)
    return (_product(rounded, matrix.weight) * matrix.scale * scale).to(x.dtype)


def weight_only(x: Tensor, matrix: QuantWeight) -> Tensor:
    return (_product(x, matrix.weight) * matrix.scale).to(x.dtype)


def unpacking(
    apply: Callable[[Tensor, QuantWeight], Tensor], x: Tensor, matrix: QuantWeight
) -> Tensor:
    """Run an int8 product on int4 weights, which are widened for the length of the call."""
    return apply(x, matrix._replace(weight=unpack(matrix.weight)))


def dynamic_experts(stacked: QuantWeight, rows: Tensor, ends: Tensor) -> Tensor:
    def apply(expert: int, part: Tensor) -> Tensor:
        return dynamic(part, QuantWeight(stacked.weight[expert], stacked.scale[expert]))

    return for_each_expert(apply, stacked.scale.shape[1], rows, ends)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    wide, pieces = x.float(), weight.split(max(_PIECE // weight.shape[1], 1))
    return torch.cat([wide @ piece.float().T for piece in pieces], 1)
