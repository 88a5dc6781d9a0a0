"""Small runs of each kernel, beside the answer worked out on the host in float32.

The answers are written out here, apart from every candidate, plain torch included.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import (
    MAX_PREFILL_LEN,
    AttentionInputs,
    AttentionKernel,
    LinearKernel,
    ModelShape,
    Pair,
)

Outcome = list[Pair]  # (found, expected)

_TOKENS = 19  # no multiple of any tile
_EPSILON = 0.25  # large enough that ignoring it shows


class Trials:
    """One method for each field of Kernels."""

    def __init__(self, device: Device, shape: ModelShape) -> None:
        self._device = device
        self._shape = shape
        self._generator = torch.Generator().manual_seed(0)

    def linear(self, kernel: LinearKernel) -> Outcome:
        width = self._shape.hidden_size
        x, weight, bias = self._random(_TOKENS, width), self._random(48, width), self._random(48)
        weight /= 16  # so that the bias counts for something
        prepared = kernel.prepare(self._put(weight))
        return [
            (kernel.apply(self._put(x), prepared, self._put(bias)), x @ weight.T + bias),
            (kernel.apply(self._put(x[:1]), prepared, None), x[:1] @ weight.T),
        ]

    def rms_norm(self, kernel: Callable[..., Tensor]) -> Outcome:
        outcome = []
        # The second is Qwen3's norm of each head; its squares overflow float16.
        for size, scale in ((self._shape.hidden_size,), 1), ((2, self._shape.head_size), 256):
            x, weight = self._random(_TOKENS, *size) * scale, self._random(size[-1])
            outcome.append((kernel(self._put(x), self._put(weight), _EPSILON), _norm(x, weight)))
        return outcome

    def add_rms_norm(self, kernel: Callable[..., Pair]) -> Outcome:
        x, residual = self._random(2, _TOKENS, self._shape.hidden_size)
        weight = self._random(self._shape.hidden_size)
        normed, total = kernel(self._put(x), self._put(residual), self._put(weight), _EPSILON)
        return [(normed, _norm(x + residual, weight)), (total, x + residual)]

    def swiglu(self, kernel: Callable[..., Tensor]) -> Outcome:
        gate, up = self._random(2, _TOKENS, self._shape.intermediate_size)
        return [(kernel(self._put(torch.cat((gate, up), 1))), gate * gate.sigmoid() * up)]

    def rotary(self, kernel: Callable[..., Pair]) -> Outcome:
        query, key, _ = self._projections(_TOKENS)
        angles = self._random(_TOKENS, self._shape.head_size // 2)
        turn = torch.polar(torch.ones_like(angles), angles)
        cos, sin = turn.real.repeat(1, 2), turn.imag.repeat(1, 2)
        found = kernel(*map(self._put, (query, key, cos, sin)))
        turned = (torch.complex(*x.chunk(2, -1)) * turn[:, None] for x in (query, key))
        return list(zip(found, (torch.cat((z.real, z.imag), -1) for z in turned), strict=True))

    def write_cache(self, kernel: Callable[..., None]) -> Outcome:
        """Reads back every slot, so that a write to the wrong one shows twice."""
        size = 3 * self._shape.block_size
        before = self._projections(size)[1:]
        cache = self._cache(3, torch.arange(size), *before)
        slots = torch.randperm(size, generator=self._generator)[: size // 2]
        _, key, value = self._projections(len(slots))
        kernel(self._put(key), self._put(value), cache, self._index(slots.int()))
        everything = self._index(torch.arange(size))
        return [
            (self._device.read_slots(blocks, everything), old.index_copy(0, slots, new).flatten(1))
            for blocks, old, new in zip(cache, before, (key, value), strict=True)
        ]

    def decode(self, kernel: AttentionKernel) -> Outcome:
        block = self._shape.block_size
        return self.attention(kernel, [1, 1, 1, 1], [1, block, block + 1, 2 * block + 5])

    def prefill(self, kernel: AttentionKernel) -> Outcome:
        return self.attention(kernel, [5, 133, 16], [5, 133, 16])

    def chunked_prefill(self, kernel: AttentionKernel) -> Outcome:
        # The last context outgrows the fixed masks, which are meant to serve any length.
        contexts = [3, self._shape.block_size + 9, MAX_PREFILL_LEN + 30]
        return self.attention(kernel, [3, 9, 40], contexts)

    def attention(
        self, kernel: AttentionKernel, query_lens: list[int], context_lens: list[int]
    ) -> Outcome:
        """One pair for each request. Their blocks lie scattered over the cache."""
        batch, num_blocks = self._scattered(np.array(query_lens), np.array(context_lens))
        slots = [
            batch.take(slice(row, row + 1)).slots(np.arange(length)[None])[0]
            for row, length in enumerate(context_lens)
        ]
        query, key, value = self._projections(sum(context_lens))
        cache = self._cache(num_blocks, torch.from_numpy(np.concatenate(slots)), key, value)
        ends = np.cumsum(context_lens)
        new = np.concatenate([np.arange(e - n, e) for e, n in zip(ends, query_lens, strict=True)])
        new_query, new_key, new_value = (self._put(x[new]) for x in (query, key, value))
        out, scale = torch.zeros_like(new_query), 1.5 * self._shape.head_size**-0.5
        kernel(batch)(AttentionInputs(new_query, new_key, new_value, out, cache, scale))
        requests = zip(
            query_lens, *(x.split(context_lens) for x in (query, key, value)), strict=True
        )
        expected = (_causal_attention(q[-count:] * scale, k, v) for count, q, k, v in requests)
        return list(zip(out.split(query_lens), expected, strict=True))

    def _scattered(self, query_lens: np.ndarray, context_lens: np.ndarray) -> tuple[Batch, int]:
        needed = -(-context_lens // self._shape.block_size)
        table = np.zeros((len(needed), needed.max()), dtype=np.int32)
        order = torch.randperm(needed.sum(), generator=self._generator).numpy()
        table[np.arange(needed.max()) < needed[:, None]] = order + 1  # vLLM pads with block 0
        return Batch(query_lens, context_lens, table, self._shape.block_size), len(order) + 1

    def _cache(self, num_blocks: int, slots: Tensor, key: Tensor, value: Tensor) -> Pair:
        keys, values = (self._device.allocate_blocks(num_blocks, self._shape) for _ in range(2))
        self._device.write_slots(keys, self._index(slots), self._put(key.flatten(1)))
        self._device.write_slots(values, self._index(slots), self._put(value.flatten(1)))
        return keys, values

    def _projections(self, tokens: int) -> tuple[Any, ...]:
        shape = self._shape
        heads = (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
        return tuple(self._random(tokens, count, shape.head_size) for count in heads)

    def _random(self, *size: int) -> Tensor:
        """Float32 values that the model's dtype holds exactly."""
        values = torch.randn(size, generator=self._generator, dtype=torch.float32)
        return values.to(self._shape.dtype).float()

    def _put(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._shape.dtype, copy=True).to(self._device.torch_device)

    def _index(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device.torch_device)


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    return x / ((x * x).mean(-1, keepdim=True) + _EPSILON).sqrt() * weight


def _causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query))
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
