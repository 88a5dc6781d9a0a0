"""Trials of the cache of K and V, and of attention with and without it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from ascend_overlay.devices.batch import PackedBatch
from ascend_overlay.devices.kernels import (
    MAX_PREFILL_LEN,
    AttentionInputs,
    AttentionKernel,
    BlockKernel,
)
from ascend_overlay.devices.ops.samples import Outcome, Samples, attend, visible

_FRESH = [5, 133, 16]
_LONG_QUERY = 150  # the 310P's splitfuse has another code path for more than 128 tokens
_COMPARED_ROWS = 40  # of a long prompt, whose every score would take the host gigabytes


class AttentionTrials(Samples):
    def blocks(self, kernel: BlockKernel) -> Outcome:
        """Reads back every slot by indexing, so that a stray write shows."""
        size = self._shape.block_size
        rows, slots = self._projections(5 * size)[1], torch.arange(5 * size)
        blocks = self._cached(5, slots, rows)
        kernel.copy(blocks, [4, 1], [1, 2])
        kernel.zero(blocks, [3])
        expected = rows.view(5, size, -1)[[0, 4, 1, 3, 4]].index_fill(0, torch.tensor(3), 0)
        return [(self._device.read_slots(blocks, self._move(slots)), expected.flatten(0, 1))]

    def write_cache(self, kernel: Callable[..., None]) -> Outcome:
        """Reads back every slot, so that a write to the wrong one shows twice."""
        everything = torch.arange(3 * self._shape.block_size)
        before = self._projections(len(everything))[1:]
        cache = [self._cached(3, everything, rows) for rows in before]
        slots = torch.randperm(len(everything), generator=self._generator)[::2]
        _, key, value = self._projections(len(slots))
        kernel(self._put(key), self._put(value), cache, self._move(slots.int()))
        found = (self._device.read_slots(blocks, self._move(everything)) for blocks in cache)
        return [
            (rows, old.index_copy(0, slots, new).flatten(1))
            for rows, old, new in zip(found, before, (key, value), strict=True)
        ]

    def decode(self, kernel: AttentionKernel) -> Outcome:
        block = self._shape.block_size
        return self.attention(kernel, [1, 1, 1, 1], [1, block, block + 1, 2 * block + 5])

    def prefill(self, kernel: AttentionKernel) -> Outcome:
        return self.attention(kernel, _FRESH, _FRESH)

    def long_prefill(self, kernel: AttentionKernel) -> Outcome:
        """Runs one KV head's group alone, to keep the host's answer cheap."""
        shape, lengths = self._shape, [MAX_PREFILL_LEN + 30]
        group = replace(shape, num_heads=shape.num_heads // shape.num_kv_heads, num_kv_heads=1)
        trials = AttentionTrials(self._device, group)
        return trials.attention(kernel, lengths, lengths, last_rows=_COMPARED_ROWS)

    def chunked_prefill(self, kernel: AttentionKernel) -> Outcome:
        # The last context outgrows the fixed masks, which are meant to serve any length.
        contexts = [3, self._shape.block_size + 9, MAX_PREFILL_LEN + 30]
        return [
            *self.attention(kernel, [3, 9, 40], contexts),
            *self.attention(kernel, [1, _LONG_QUERY], [7, _LONG_QUERY + 21]),
            *self.attention(kernel, [_LONG_QUERY + 21], [MAX_PREFILL_LEN + _LONG_QUERY]),
        ]

    def windowed(self, kernel: AttentionKernel) -> Outcome:
        """Only a tiny window shows one token too many. Decodes may take a path of their own."""
        far, wide = (
            2 * self._shape.block_size + 2,
            min(self._shape.window or 0, 2 * MAX_PREFILL_LEN),
        )
        long = max(far, _LONG_QUERY)
        return [
            *self.attention(kernel, [1, 1, 1], [2, 9, far], window=3),
            *self.attention(kernel, [1, 20, 9], [far, 20, far], window=3),
            # Its last rows see nothing of whole blocks, which a running softmax can turn to NaN.
            *self.attention(kernel, [long], [long + 5], window=3),
            *self.attention(kernel, [1, 9], [5, wide + wide // 2 + 9], window=wide),
        ]

    def int8_attention(self, kernel: AttentionKernel) -> Outcome:
        return self.attention(kernel, [1, 9], [5, self._shape.block_size + 30], int8=True)

    def bidirectional(self, kernel: AttentionKernel) -> Outcome:
        assert self._shape.encoder
        return self.packed(kernel, [1, *_FRESH], *self._shape.encoder, causal=False)

    def expanded_prefill(self, kernel: AttentionKernel) -> Outcome:
        return self.packed(
            kernel, _FRESH, self._shape.num_heads, self._shape.head_size, causal=True
        )

    def attention(
        self,
        kernel: AttentionKernel,
        query_lens: list[int],
        context_lens: list[int],
        window: int | None = None,
        int8: bool = False,
        last_rows: int = 0,
    ) -> Outcome:
        """One pair for each request, of all its rows or of its `last_rows`."""
        batch, num_blocks, slots, new = self._scatter(query_lens, context_lens)
        query, key, value = self._projections(len(slots))
        if int8:
            stored = [self._cached_in_int8(num_blocks, slots, rows) for rows in (key, value)]
            cache, ranges = [blocks for blocks, _ in stored], [steps for _, steps in stored]
        else:
            cache, ranges = [self._cached(num_blocks, slots, rows) for rows in (key, value)], []
        new_query, new_key, new_value = (self._put(x[new]) for x in (query, key, value))
        out, scale = torch.zeros_like(new_query), 1.5 * self._shape.head_size**-0.5
        inputs = AttentionInputs(new_query, new_key, new_value, out, cache, scale, ranges)
        kernel(replace(batch, window=window))(inputs)
        requests = zip(
            (rows[-last_rows:] for rows in query[new].split(query_lens)),
            key.split(context_lens),
            value.split(context_lens),
            strict=True,
        )
        expected = (
            attend(q * scale, k, v, visible(len(q), len(k), window)) for q, k, v in requests
        )
        return list(
            zip((rows[-last_rows:] for rows in out.split(query_lens)), expected, strict=True)
        )

    def packed(
        self, kernel: AttentionKernel, lengths: list[int], heads: int, size: int, causal: bool
    ) -> Outcome:
        tensors = self._random(3, sum(lengths), heads, size)
        query, key, value = map(self._put, tensors)
        out, scale = torch.zeros_like(query), 1.5 * size**-0.5
        batch = PackedBatch.of(np.array(lengths), causal)
        kernel(batch)(AttentionInputs(query, key, value, out, (), scale))
        expected = (
            attend(q * scale, k, v, visible(len(q), len(q)) | (not causal))
            for q, k, v in tensors.split(lengths, dim=1)
        )
        return list(zip(out.split(lengths), expected, strict=True))
