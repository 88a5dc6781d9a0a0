"""Computes products with int8 and int4 weights, and converts an int8 cache, in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import QuantParams, QuantWeight
from ascend_overlay.devices.native.moe import Groups, for_each_expert

_PIECE = 2**20  # weights widened at a time, so that a float copy of a matrix never exists
_SMALLEST_SCALE = 1e-30  # for a row of zeros


@dataclass(slots=True)
class Int8Rows:
    """Holds a product's inputs, which the operator before it has already rounded to int8."""

    values: Tensor  # [T, inputs]
    scale: Tensor | None  # float32 [T]. None if they are in the weight's fixed range.
    dtype: torch.dtype  # that they had, and that the product gets
    source: Tensor | None = None  # for a fixed range: rows that are finite only where these were


Rows = Tensor | Int8Rows


def in_floats(x: Rows) -> Tensor:
    """Return the rows in their dtype. Any in int8 must have a scale of their own."""
    if isinstance(x, Tensor):
        return x
    assert x.scale is not None
    return (x.values * x.scale[:, None]).to(x.dtype)


def to_int8(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    return (x.float() / scale + offset).round_().clamp_(-128, 127).to(torch.int8)


def to_int8_by_expert(x: Tensor, stacked: QuantWeight, experts: Tensor) -> Tensor:
    """Round each row to int8 in the fixed range of its expert."""
    assert stacked.input_scale is not None
    assert stacked.input_offset is not None
    ranges = stacked.input_scale, stacked.input_offset
    return to_int8(x, *(each.index_select(0, experts) for each in ranges))


def from_int8(x: Tensor, scales: QuantParams, dtype: torch.dtype) -> Tensor:
    return (x - scales.offset).mul_(scales.scale).to(dtype)


def by_token(x: Rows) -> Int8Rows:
    """Round each row to int8 by a scale of its own, which is not finite if the row is not."""
    if isinstance(x, Int8Rows):
        return x
    wide = x.float()
    scale = wide.abs().amax(1).div_(127).clamp_(min=_SMALLEST_SCALE)
    return Int8Rows((wide / scale.unsqueeze(1)).round_().to(torch.int8), scale, x.dtype)


def unpack(packed: Tensor) -> Tensor:
    """Widen int4 to int8. A byte holds an even row in its low half, and the next in its high."""
    return torch.stack(((packed << 4) >> 4, packed >> 4), 1).flatten(0, 1)


def pack(values: Tensor) -> Tensor:
    """Pack int4 values, given in int8, as `unpack` reads them."""
    return (values[0::2] & 15) | (values[1::2] << 4)


def dequantize_groups(values: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    """Return int8 [outputs, inputs] in float32, by a scale and an offset [outputs, groups]."""
    by_group = values.float().unflatten(1, (scale.shape[1], -1))
    return by_group.add_(offset[..., None]).mul_(scale[..., None]).flatten(1)


def propagate_non_finite(x: Rows, out: Tensor) -> Tensor:
    """Make a row of `out` NaN if that of `x` is not finite, which a fixed range would clamp."""
    source = x if isinstance(x, Tensor) else x.source
    assert source is not None
    return out.add_(source.sum(1, keepdim=True, dtype=torch.float32).mul_(0).to(out.dtype))


def static(x: Rows, matrix: QuantWeight) -> Tensor:
    assert matrix.input_scale is not None
    assert matrix.input_offset is not None
    assert matrix.int_bias is not None
    if isinstance(x, Int8Rows):
        values = x.values
    else:
        values = to_int8(x, matrix.input_scale, matrix.input_offset)
    sums = _product(values, matrix.weight)
    return propagate_non_finite(x, ((sums + matrix.int_bias) * matrix.scale).to(x.dtype))


def dynamic(x: Rows, matrix: QuantWeight) -> Tensor:
    rows = by_token(x)
    assert rows.scale is not None
    sums = _product(rows.values, matrix.weight)
    return sums.mul_(matrix.scale).mul_(rows.scale.unsqueeze(1)).to(x.dtype)


def weight_only(x: Rows, matrix: QuantWeight) -> Tensor:
    return (_product(in_floats(x), matrix.weight) * matrix.scale).to(x.dtype)


def by_group(x: Rows, matrix: QuantWeight) -> Tensor:
    """Multiply floats by an int8 weight that has groups."""
    assert matrix.offset is not None
    wide, rows = in_floats(x).float(), max(_PIECE // matrix.weight.shape[1], 1)
    fields = (each.split(rows) for each in (matrix.weight, matrix.scale, matrix.offset))
    parts = [wide @ dequantize_groups(*piece).T for piece in zip(*fields, strict=True)]
    return torch.cat(parts, 1).to(x.dtype)


def dynamic_by_group(x: Rows, matrix: QuantWeight) -> Tensor:
    return by_group(in_floats(by_token(x)), matrix)


def unpacking(apply: Callable[[Rows, QuantWeight], Tensor], x: Rows, matrix: QuantWeight) -> Tensor:
    """Run an int8 product on int4 weights, which are widened for the length of the call."""
    return apply(x, matrix._replace(weight=unpack(matrix.weight)))


def expert_by_expert(
    product: Callable[[Rows, QuantWeight], Tensor], stacked: QuantWeight, x: Rows, groups: Groups
) -> Tensor:
    """Run `product` on each expert's rows and matrix."""

    def apply(expert: int, rows: Tensor) -> Tensor:
        fields = (x if x is None else x[expert] for x in stacked)
        return product(rows, QuantWeight._make(fields))

    return for_each_expert(apply, stacked.scale.shape[1], in_floats(x), groups)


def _product(x: Tensor, weight: Tensor) -> Tensor:
    wide, pieces = x.float(), weight.split(max(_PIECE // weight.shape[1], 1))
    parts = [wide @ piece.float().T for piece in pieces]
    return torch.cat(parts, 1) if len(parts) > 1 else parts[0]
