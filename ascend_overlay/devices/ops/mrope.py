"""Defines the other rotary embeddings: M-RoPE, and those of part of a head or of adjacent pairs.

In M-RoPE a token has three positions, for time, height and width. Each frequency takes one of them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.op import Op, Outcome, Resolver
from ascend_overlay.devices.ops.rotary import ROTARY, RotaryKernel, cos_and_sin
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import AttentionShape, SampleModel

# (query [T, H * D], key). It may overwrite them.
Rotate = Callable[[Tensor, Tensor], Pair]
# (positions [T], or [3, T] with sections; vLLM's cos_sin_cache). Called once for all layers.
MRopeKernel = Callable[[Tensor, Tensor], Rotate]

_TRIAL_POSITIONS = 50


class RopeShape(NamedTuple):
    """Describes the rotary embedding before one attention layer."""

    dtype: torch.dtype
    num_heads: int
    num_kv_heads: int
    head_size: int
    rotary_dim: int  # the first so many values of a head are rotated
    is_neox: bool = True  # pairs are half of those apart, and else adjacent
    sections: tuple[int, ...] = ()  # how many frequencies take each of M-RoPE's positions
    interleaved: bool = False  # the frequencies take them in turn, and else section by section

    @classmethod
    def of(cls, heads: AttentionShape, rotary_dim: int, is_neox: bool) -> Self:
        """Return the shape for these heads, with one position a token."""
        sizes = heads.num_heads, heads.num_kv_heads, heads.head_size
        return cls(heads.dtype, *sizes, rotary_dim, is_neox)

    @property
    def is_plain(self) -> bool:
        """Whether `ROTARY` alone serves it."""
        return self.rotary_dim == self.head_size and self.is_neox and not self.sections


def _axes(shape: RopeShape) -> np.ndarray:
    """Return which position each frequency takes.

    Sections of 3, 2 and 1 give 0 0 0 1 1 2, or 0 1 2 0 1 0 when interleaved.
    """
    if not shape.interleaved:
        return np.arange(3).repeat(shape.sections)
    turn, axis = np.divmod(np.arange(shape.rotary_dim // 2), 3)
    return np.where(turn < np.array(shape.sections)[axis], axis, 0)


def _native(resolver: Resolver, shape: RopeShape) -> MRopeKernel:
    """Look the angles up in plain torch, and leave the rotation to the kernel for whole heads."""
    rotated = AttentionShape(shape.dtype, shape.num_heads, shape.num_kv_heads, shape.rotary_dim)
    kernel = resolver.resolve(ROTARY, rotated)
    if shape.sections:
        takes_axis = np.tile(_axes(shape), 2) == np.array([[1], [2]])
        is_height, is_width = resolver.device.upload(takes_axis, torch.bool)

    def prepare(positions: Tensor, cos_sin_cache: Tensor) -> Rotate:
        rows = cos_sin_cache.index_select(0, positions.flatten())
        if shape.sections:
            time, height, width = rows.unflatten(0, (3, -1))
            rows = torch.where(is_width, width, torch.where(is_height, height, time))
        return partial(_rotate, shape, kernel, *cos_and_sin(rows))

    return prepare


def _rotate(
    shape: RopeShape, kernel: RotaryKernel, cos: Tensor, sin: Tensor, query: Tensor, key: Tensor
) -> Pair:
    parts = [
        x.unflatten(1, (-1, shape.head_size))[None, ..., : shape.rotary_dim] for x in (query, key)
    ]
    if not shape.is_neox:  # seen as the first of each pair, and then the second of each
        parts = [x.unflatten(3, (-1, 2)).mT for x in parts]
    new_query, new_key = kernel(parts[0].flatten(3), parts[1].flatten(3), cos, sin)
    if shape.is_neox and shape.rotary_dim == shape.head_size:
        return new_query[0].flatten(1), new_key[0].flatten(1)
    for part, new in zip(parts, (new_query, new_key), strict=True):
        if new is not part:  # one token's one head is contiguous, and may be rotated where it lies
            part.copy_(new.reshape(part.shape))
    return query, key


def _trial(samples: Samples, shape: RopeShape, kernel: MRopeKernel) -> Outcome:
    half = shape.rotary_dim // 2
    angles = samples.random(_TRIAL_POSITIONS, half)
    positions = torch.stack([samples.permutation(_TRIAL_POSITIONS)[:NUM_TOKENS] for _ in range(3)])
    angle = angles[positions[0]]
    for axis, count in list(enumerate(shape.sections))[1:]:
        start = sum(shape.sections[:axis])
        taken = slice(axis, 3 * count, 3) if shape.interleaved else slice(start, start + count)
        angle[:, taken] = angles[positions[axis], taken]
    given = samples.move((positions if shape.sections else positions[0]).int())
    rotate = kernel(given, samples.put(torch.cat((angles.cos(), angles.sin()), 1)))
    counts = shape.num_heads, shape.num_kv_heads
    heads = [samples.random(NUM_TOKENS, count, shape.head_size) for count in counts]
    rows = [x.flatten(1) for x in heads]
    found = *rotate(*map(samples.put, rows)), *rotate(*samples.put_side_by_side(rows, 1))
    pairs = torch.arange(2 * half)
    first, second = pairs.view(2, half) if shape.is_neox else pairs.view(half, 2).T
    for x in heads:
        turned = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angle[:, None])
        x[..., first], x[..., second] = turned.real, turned.imag
    return [(new, x.flatten(1)) for new, x in zip(found, heads * 2, strict=True)]


def _selftest_shape(model: SampleModel) -> RopeShape | None:
    """Return Qwen3.5's, for a model with its recurrent layers."""
    if not (model.mamba and model.mamba.delta_rule):
        return None
    shape = RopeShape.of(model.attention, rotary_dim=64, is_neox=True)
    return shape._replace(sections=(11, 11, 10), interleaved=True)


MROPE = Op[RopeShape, MRopeKernel](
    role="mrope",
    native=_native,
    trial=_trial,
    selftest_shape=_selftest_shape,
    native_allows_graphs=True,
)
