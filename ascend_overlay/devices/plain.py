"""Kernels in plain torch. They run on any device, and are each kernel's last candidate."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import AttentionKernel, Candidate, LinearKernel, Pair

NAME = "torch"


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.float()  # squares overflow float16
    scale = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return (wide * scale).to(x.dtype).mul_(weight)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Pair:
    total = x + residual
    return rms_norm(total, weight, epsilon), total


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.addcmul(x * cos, torch.cat((-second, first), dim=-1), sin)

    return rotate(query), rotate(key)


def _write_cache(device: Device, key: Tensor, value: Tensor, cache: Pair, slots: Tensor) -> None:
    slots = slots.long()
    device.write_slots(cache[0], slots, key.flatten(1))
    device.write_slots(cache[1], slots, value.flatten(1))


def after(
    preferred: dict[str, list[Candidate]], device: Device, attention: AttentionKernel
) -> dict[str, list[Candidate]]:
    """Each kernel's candidates: the device's preferred ones, then plain torch."""
    kernels = {
        "linear": LinearKernel(lambda weight: weight, functional.linear),
        "rms_norm": rms_norm,
        "add_rms_norm": add_rms_norm,
        "swiglu": swiglu,
        "rotary": rotary,
        "write_cache": partial(_write_cache, device),
        "decode": attention,
        "prefill": attention,
        "chunked_prefill": attention,
    }
    return {
        role: [*preferred.get(role, []), Candidate(NAME, kernel)]
        for role, kernel in kernels.items()
    }
