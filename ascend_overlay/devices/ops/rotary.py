"""Defines the rotary embedding of whole heads, which pairs their two halves."""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.op import Op, Outcome
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import AttentionShape

# (query [1, T, H, D], key, cos [1, T, 1, D], sin), as torch_npu's operators take them: each further
# view would cost an eager layer microseconds. It may overwrite query and key.
RotaryKernel = Callable[[Tensor, Tensor, Tensor, Tensor], Pair]


def cos_and_sin(rows: Tensor) -> Pair:
    """Return the kernel's cos and sin from rows of vLLM's table, which hold half of each."""
    cos, sin = (torch.cat((half, half), dim=-1) for half in rows[None, :, None].chunk(2, dim=-1))
    return cos, sin


def _native(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.addcmul(x * cos, torch.cat((-second, first), dim=-1), sin)

    return rotate(query), rotate(key)


def _trial(samples: Samples, shape: AttentionShape, kernel: RotaryKernel) -> Outcome:
    query = samples.random(1, NUM_TOKENS, shape.num_heads, shape.head_size)
    key = samples.random(1, NUM_TOKENS, shape.num_kv_heads, shape.head_size)
    angles = samples.random(1, NUM_TOKENS, 1, shape.head_size // 2)
    turn = torch.polar(torch.ones_like(angles), angles)
    cos, sin = turn.real.tile(2), turn.imag.tile(2)
    layouts = map(samples.put, (query, key)), samples.put_side_by_side((query, key), 2)
    found = [x for q, k in layouts for x in kernel(q, k, samples.put(cos), samples.put(sin))]
    turned = (torch.complex(*x.chunk(2, -1)) * turn for x in (query, key) * 2)
    return list(zip(found, (torch.cat((z.real, z.imag), -1) for z in turned), strict=True))


ROTARY = Op[AttentionShape, RotaryKernel](
    role="rotary",
    native=lambda resolver, shape: _native,
    trial=_trial,
    selftest_shape=lambda model: model.attention._replace(block_size=0, window=None),
    native_allows_graphs=True,
)
