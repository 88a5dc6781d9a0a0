"""Holds the arithmetic on int8 and int4 that the quantized operators share, on host tensors."""

import torch

from ascend_overlay.simulator import traffic
from ascend_overlay.simulator.shapes_only import turns

INT4_GROUP_SIZE = 256
_EXACT_TERMS = 1024  # so many products of two int8s have an exact sum in float32


def quantize_per_token(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    token_scales = values.float().abs().amax(1) / 127
    return round_to_int8(values.float() / token_scales[:, None]), token_scales


def round_to_int8(values: torch.Tensor) -> torch.Tensor:
    return values.nan_to_num(0).round().clamp(-128, 127).to(torch.int8).contiguous()


def decode_scale(encoded: torch.Tensor) -> torch.Tensor:
    """Return the float32 whose bits are in the low half of each int64."""
    return encoded.int().view(torch.float32)


def exact_product(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiply two matrices of small whole numbers into float64, and declare the arithmetic."""
    traffic.computes(2 * len(left) * right.numel())
    sums = torch.zeros(len(left), right.shape[1], dtype=torch.float64)
    pieces = zip(left.split(_EXACT_TERMS, 1), right.split(_EXACT_TERMS), strict=True)
    for some, rows in turns([*pieces]):
        sums += some.float() @ rows.float()
    return sums


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    """Return the eight signed values of each int32 [inputs, outputs / 8], the lowest first."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32)
    return (packed[..., None] << (28 - shifts) >> 28).flatten(1)


def dequantizing_product(
    left: torch.Tensor, weight: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor
) -> torch.Tensor:
    """Multiply 16-bit rows by int8 or packed int4, whose ranges are [groups, outputs] or 1-D.

    The weight is dequantized in the rows' dtype.
    """
    values = unpack_int4(weight) if weight.dtype is torch.int32 else weight
    scales, offsets = (each.reshape(-1, 1, values.shape[1]) for each in (scales, offsets))
    right = ((values.unflatten(0, (len(scales), -1)) + offsets) * scales).flatten(0, 1)
    traffic.computes(2 * len(left) * right.numel())
    return left.float() @ right.float()


def int4_product(
    left: torch.Tensor, packed: torch.Tensor, scales: torch.Tensor, correction: torch.Tensor
) -> torch.Tensor:
    """Multiply int8 rows by int32 [inputs, outputs / 8], with encoded `scales` [groups, outputs].

    The kernels split each input into its high half, and its low half less 8. So they multiply by
    `left` - 8, and the caller's `correction` must make up for that.
    """
    size = len(packed) // len(scales)
    out = correction.double()
    for some, rows, scale in zip(left.split(size, 1), packed.split(size), scales, strict=True):
        out = out + exact_product(some.float() - 8, unpack_int4(rows)) * decode_scale(scale)
    return out
