"""Batched paged attention in plain torch.

Requests of like size are padded into a group, and a group is one call. Padding repeats a
request's own last slot, so that nothing stale in the cache is ever read: a masked NaN would
still spoil the sum.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch, keep_if_small
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Attend, AttentionInputs, ModelShape

_MAX_GATHERED = 2**22  # elements of K in a group, unless one request alone has more
_MAX_QUERY_LEN = 256  # shorter pieces skip more of the masked triangle
_SHORT_CONTEXT = 64  # padding up to here costs less than another call

# (query [B, H, Q, D], key and value [B, Hk, L, D], additive mask [B, 1, Q, L], scale)
Softmax = Callable[[Tensor, Tensor, Tensor, Tensor, float], Tensor]


def fused_softmax(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Never holds the scores, but needs torch's fused kernel."""
    shape = query.shape
    if shape[2] == 1:  # the heads that share a K become its queries, so K is read once
        query = query.reshape(shape[0], key.shape[1], -1, shape[3])
    attend = functional.scaled_dot_product_attention
    return attend(query, key, value, mask, scale=scale, enable_gqa=True).reshape(shape)


def matmul_softmax(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    grouped = (*key.shape[:2], -1)
    scores = (query * scale).reshape(*grouped, query.shape[3]) @ key.transpose(2, 3)
    weights = (scores.view(*query.shape[:3], -1) + mask).float().softmax(-1).to(value.dtype)
    return (weights.view(*grouped, key.shape[2]) @ value).view(query.shape)


class _Group(NamedTuple):
    query_rows: Tensor  # [B * Q], each request's last token first
    slots: Tensor  # [B * L]
    mask: Tensor  # [B, 1, Q, L]
    real: Tensor | None  # which of the B * Q rows are not padding; None if all
    out_rows: Tensor


@dataclass(frozen=True)
class PlainAttention:
    device: Device
    shape: ModelShape
    softmax: Softmax
    max_scores: int  # Q * L of a group, for one head

    def __call__(self, batch: Batch) -> Attend:
        max_lens = np.clip(self.max_scores // batch.context_lens, 1, _MAX_QUERY_LEN)
        pieces = batch.split_queries(max_lens)
        ends = pieces.query_lens.cumsum()
        builders = [
            partial(self._build, pieces.take(rows), ends[rows]) for rows in self._rows(pieces)
        ]
        # A slot index and a mask entry for each token of context, padded to at most twice that.
        groups = keep_if_small(builders, size=24 * int(pieces.context_lens.sum()))

        def attend(inputs: AttentionInputs) -> None:
            for group in groups():
                self._attend(group, inputs)

        return attend

    def _rows(self, pieces: Batch) -> Iterator[np.ndarray]:
        """The rows of each group. Lengths in one group lie within a factor of two."""
        query_class = np.ceil(np.log2(pieces.query_lens))
        context_class = np.ceil(np.log2(np.maximum(pieces.context_lens, _SHORT_CONTEXT)))
        classes = query_class * 64 + context_class
        max_slots = _MAX_GATHERED // (self.shape.num_kv_heads * self.shape.head_size)
        for size_class in np.unique(classes):
            rows = np.flatnonzero(classes == size_class)
            slots = min(max_slots, self.max_scores // int(pieces.query_lens[rows].max()))
            count = max(1, slots // int(pieces.context_lens[rows].max()))
            yield from np.split(rows, range(count, len(rows), count))

    def _build(self, batch: Batch, query_ends: np.ndarray) -> _Group:
        query_lens, context_lens = batch.query_lens[:, None], batch.context_lens[:, None]
        width, length = int(query_lens.max()), int(context_lens.max())
        back = np.arange(width)
        query_rows = (query_ends[:, None] - 1 - np.minimum(back, query_lens - 1)).ravel()
        slots = batch.slots(np.minimum(np.arange(length), context_lens - 1)).ravel()
        # With the queries reversed, row i sees column j when i + j is within the context. So the
        # mask is a view that slides along one line, and takes no square of memory.
        line = np.where(np.arange(width + length) < context_lens, 0.0, -np.inf)
        mask = self.device.upload(line, self.shape.dtype).as_strided(
            (len(batch), 1, width, length), (width + length, 0, 1, 1)
        )
        index = partial(self.device.upload, dtype=torch.int64)
        real = np.flatnonzero(back < query_lens)
        padded = len(real) < len(query_rows)
        return _Group(
            index(query_rows),
            index(slots),
            mask,
            index(real) if padded else None,
            index(query_rows[real]),
        )

    def _attend(self, group: _Group, inputs: AttentionInputs) -> None:
        count, _, width, length = group.mask.shape
        heads, head_size = inputs.query.shape[1:]
        query = inputs.query.index_select(0, group.query_rows).view(count, width, heads, head_size)
        key, value = (
            self.device.read_slots(blocks, group.slots).view(count, length, -1, head_size)
            for blocks in inputs.cache
        )
        query, key, value = (x.transpose(1, 2) for x in (query, key, value))
        result = self.softmax(query, key, value, group.mask, inputs.scale)
        result = result.transpose(1, 2).reshape(-1, heads, head_size)
        if group.real is not None:
            result = result.index_select(0, group.real)
        inputs.out.index_copy_(0, group.out_rows, result)
