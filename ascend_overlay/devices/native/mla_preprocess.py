"""Computes MLA's projections by head, its rotation and its cache write, in plain torch."""

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import Pair, QuantParams
from ascend_overlay.devices.mla import Angles, Destination, RotateKernel
from ascend_overlay.devices.native.quantized import to_int8


def by_head(x: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(x.transpose(0, 1), weight).transpose(0, 1)


def rotate(in_halves: bool, x: Tensor, angles: Angles) -> Tensor:
    cos, sin = (each[:, None, : x.shape[2] // 2] for each in angles)
    even, odd = x[..., ::2], x[..., 1::2]
    turned = torch.addcmul(even * cos, odd, sin, value=-1), torch.addcmul(odd * cos, even, sin)
    return torch.cat(turned, -1) if in_halves else torch.stack(turned, -1).flatten(2)


def write_normed(
    rotate: RotateKernel,
    latent: Tensor,
    key_rope: Tensor,
    to: Destination,
    latent_scale: QuantParams | None = None,
) -> Pair:
    """Do what a WriteKernel does after its norm. With a scale, the latents are cached in int8."""
    key_rope = rotate(key_rope[:, None], to.angles)
    to.slots.write(to.cache[0], to_int8(latent, *latent_scale) if latent_scale else latent)
    to.slots.write(to.cache[1], key_rope)
    return latent, key_rope
