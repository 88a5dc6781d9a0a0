"""Defines the operators of DeepSeek-V4 alone: decodes over compressed rows, and its rotation."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import SPLIT_KV_LEN
from ascend_overlay.devices.native.partial_attention import PartialKernel, attend_to_contexts
from ascend_overlay.devices.op import Op, Outcome
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import AttentionShape, RowShape, SampleModel


class Angles(NamedTuple):
    """Holds each token's rotation. Both are [T, 1, size], with each pair's value twice."""

    cos: Tensor
    sin: Tensor


RotatePairs = Callable[[Tensor, Angles], Tensor]  # of [T, heads, size]


def _trial_decode(samples: Samples, shape: AttentionShape, kernel: PartialKernel) -> Outcome:
    outcome = []
    for lengths in [1, shape.block_size + 1, 2 * shape.block_size + 5], [SPLIT_KV_LEN]:
        batch, num_blocks, slots, _ = samples.scatter([1] * len(lengths), lengths, shape.block_size)
        rows = samples.random(len(slots), 1, shape.head_size)
        query = samples.random(len(lengths), shape.num_heads, shape.head_size, scale=2)
        blocks = samples.cached(num_blocks, shape.block_size, slots, rows)
        found = kernel(batch)(samples.put(query), blocks)
        for heads, seen, out, lse in zip(query, rows[:, 0].split(lengths), *found, strict=True):
            powers = (heads @ seen.T / shape.head_size**0.5).exp()
            total = powers.sum(1)
            outcome += [(out, powers @ seen / total[:, None]), (lse, total.log())]
    return outcome


def _decode_in_selftest(model: SampleModel) -> AttentionShape | None:
    if not (model.indexer and (mla := model.mla)):
        return None
    return AttentionShape(mla.dtype, mla.num_heads, 1, mla.rank, mla.block_size)


def _rotate_pairs(x: Tensor, angles: Angles) -> Tensor:
    turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
    return torch.addcmul(x * angles.cos, turned, angles.sin)


def _trial_rotate(samples: Samples, shape: RowShape, kernel: RotatePairs) -> Outcome:
    """Rotate the ends of longer heads, as the model does."""
    cos, sin = samples.random(2, NUM_TOKENS, 1, shape.width // 2)
    angles = Angles(*(samples.put(x.repeat_interleave(2, -1)) for x in (cos, sin)))
    outcome = []
    for heads in 1, 64:
        x = samples.random(NUM_TOKENS, heads, 2 * shape.width)
        pairs = torch.view_as_complex(x[..., shape.width :].unflatten(-1, (-1, 2)))
        expected = torch.view_as_real(pairs * torch.complex(cos, sin)).flatten(-2)
        outcome.append((kernel(samples.put(x)[..., shape.width :], angles), expected))
    return outcome


# One query token a row of the batch, whose contexts count compressed rows.
COMPRESSED_DECODE = Op[AttentionShape, PartialKernel](
    role="compressed_decode",
    native=lambda resolver, shape: partial(attend_to_contexts, resolver.device, shape),
    trial=_trial_decode,
    selftest_shape=_decode_in_selftest,
)
ROTATE_PAIRS = Op[RowShape, RotatePairs](
    role="rotate_pairs",
    native=lambda resolver, shape: _rotate_pairs,
    trial=_trial_rotate,
    selftest_shape=lambda model: model.mla and RowShape(model.mla.dtype, model.mla.rope_size),
    native_allows_graphs=True,
)
