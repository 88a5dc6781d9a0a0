"""Pads requests of like size into groups, so that plain torch serves a group in one call.

Padding repeats a request's own last slot, so that nothing stale in the cache is ever read: a
masked NaN would still spoil the sum.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch, PackedBatch, keep_if_small
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import BlockKernel
from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS

_MAX_GATHERED = 2**22  # elements of K in a group, unless one request alone has more
_MAX_QUERY_LEN = 256  # shorter pieces skip more of the masked triangle
_SHORT_CONTEXT = 64  # padding up to here costs less than another call


class RequestGroup(NamedTuple):
    """Holds B requests, padded to Q query tokens and a context of L."""

    query_rows: Tensor  # [B * Q], each request's last token first
    read: Callable[[Tensor], Tensor]  # a cache tensor's B * L rows
    mask: Tensor  # [B, 1, Q, L], additive
    real: Tensor | None  # which of the B * Q rows are not padding; None if all
    out_rows: Tensor

    def queries(self, tokens: Tensor) -> Tensor:
        """Gather [B, Q, ...] from a tensor with a row for each query token."""
        return tokens.index_select(0, self.query_rows).unflatten(0, (len(self.mask), -1))

    def context(self, blocks: Tensor) -> Tensor:
        """Gather [B, L, all heads] from a cache tensor."""
        return self.read(blocks).view(len(self.mask), self.mask.shape[3], -1)

    def store(self, out: Tensor, result: Tensor) -> None:
        """Write a result [B, Q, ...] to its tokens' rows of `out`."""
        rows = result.flatten(0, 1)
        out.index_copy_(0, self.out_rows, rows if self.real is None else rows[self.real])


@dataclass(frozen=True)
class Grouping:
    """Divides a batch into groups, and builds the indices and the mask of each."""

    device: Device
    dtype: torch.dtype
    row_size: int  # elements of K for each token
    max_scores: int  # B * Q * L of a group
    blocks: BlockKernel = NATIVE_BLOCKS

    def __call__(self, batch: Batch) -> Callable[[], Iterable[RequestGroup]]:
        batch = batch.within_window()
        max_lens = np.clip(self.max_scores // batch.context_lens, 1, _MAX_QUERY_LEN)
        pieces = batch.split_queries(max_lens)
        if batch.causal or not batch.window:
            pieces = pieces.within_window()
            # A slot index and a mask entry for each token of context, padded to at most twice that.
            reach, size = pieces.context_lens, 24 * int(pieces.context_lens.sum())
        else:  # each piece has its request's whole context, and a mask with a row for each token
            reach = replace(batch, causal=True).split_queries(max_lens).context_lens
            size = 16 * int(pieces.query_lens @ pieces.context_lens)
        ends = pieces.query_lens.cumsum()
        builders = [
            partial(self._build, pieces.take(rows), ends[rows], reach[rows])
            for rows in self._rows(pieces)
        ]
        return keep_if_small(builders, size)

    def reader(self, slots: np.ndarray, block_size: int) -> Callable[[Tensor], Tensor]:
        """Return a function that reads these slots from any layer's cache tensor."""
        return self.device.slot_reader(self.blocks, slots, block_size)

    def _rows(self, pieces: Batch) -> Iterator[np.ndarray]:
        """Yield the rows of each group. Lengths in one group lie within a factor of two."""
        query_class = np.ceil(np.log2(pieces.query_lens))
        context_class = np.ceil(np.log2(np.maximum(pieces.context_lens, _SHORT_CONTEXT)))
        classes = query_class * 64 + context_class
        max_slots = _MAX_GATHERED // self.row_size
        for size_class in np.unique(classes):
            rows = np.flatnonzero(classes == size_class)
            slots = min(max_slots, self.max_scores // int(pieces.query_lens[rows].max()))
            count = max(1, slots // int(pieces.context_lens[rows].max()))
            yield from np.split(rows, range(count, len(rows), count))

    def _build(self, batch: Batch, query_ends: np.ndarray, reach: np.ndarray) -> RequestGroup:
        """Pad the requests of `batch` to one query length and one context length.

        `reach` is how many tokens of its context lie up to each request's last query token.
        """
        query_lens, context_lens = batch.query_lens[:, None], batch.context_lens[:, None]
        width, length = int(query_lens.max()), int(context_lens.max())
        back = np.arange(width)
        query_rows = (query_ends[:, None] - 1 - np.minimum(back, query_lens - 1)).ravel()
        slots = batch.slots(np.minimum(np.arange(length), context_lens - 1)).ravel()
        index = partial(self.device.upload, dtype=torch.int64)
        read: Callable[[Tensor], Tensor]
        if isinstance(batch, PackedBatch):
            read = partial(_select_rows, index(slots))
        else:
            read = self.reader(slots, batch.block_size)
        real = np.flatnonzero(back < query_lens)
        padded = len(real) < len(query_rows)
        return RequestGroup(
            query_rows=index(query_rows),
            read=read,
            mask=self._mask(batch, reach, width, length),
            real=index(real) if padded else None,
            out_rows=index(query_rows[real]),
        )

    def _mask(self, batch: Batch, reach: np.ndarray, width: int, length: int) -> Tensor:
        """Return the mask as a strided view of one line, which takes no square of memory.

        With the queries reversed, whether row i sees column j depends on i + j alone.
        """

        def spread(seen: np.ndarray, by_row: bool) -> Tensor:
            line = self.device.upload(np.where(seen, 0.0, -np.inf), self.dtype)
            strides = width + length, 0, int(by_row), 1
            return line.as_strided((len(batch), 1, width, length), strides)

        line = np.arange(width + length)
        behind = reach[:, None] - 1 - line
        if batch.causal:
            return spread((behind >= 0) & (behind < (batch.window or length)), by_row=True)
        mask = spread(line < batch.context_lens[:, None], by_row=False)
        return mask + spread(behind < batch.window, by_row=True) if batch.window else mask


def _select_rows(rows: Tensor, tokens: Tensor) -> Tensor:
    return tokens.index_select(0, rows)
