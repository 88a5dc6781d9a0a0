"""The layers around attention, in plain torch. They run on any device."""

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.kernels import Pair


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.float()  # squares overflow float16
    scale = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return (wide * scale).to(x.dtype).mul_(weight)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Pair:
    total = x + residual
    return rms_norm(total, weight, epsilon), total


def row_max_abs(x: Tensor) -> Tensor:
    # Whether a card's maximum passes a NaN on is not documented. Its sum does.
    nan_or_zero = x.sum(-1, keepdim=True, dtype=torch.float32).mul_(0)
    return nan_or_zero.add_(x.abs().amax(-1, keepdim=True))


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.addcmul(x * cos, torch.cat((-second, first), dim=-1), sin)

    return rotate(query), rotate(key)
