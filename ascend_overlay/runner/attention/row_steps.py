"""Says where one step writes and reads in a cache of rows.

A step has its numbers on the host. A step of decodes may come as an `UploadedBatch` in their place,
with a row for each token, and then no size here depends on those numbers: a graph can hold it.
"""

from collections.abc import Callable, Hashable
from functools import cached_property, partial
from typing import TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch, UploadedBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.mla import Select, SelectKernel
from ascend_overlay.devices.native.partial_attention import (
    AttendPartly,
    PartialKernel,
    Seen,
    attend_to_contexts,
    attend_to_seen,
)
from ascend_overlay.devices.shapes import AttentionShape

T = TypeVar("T")


class TokenPlaces:
    """Holds each token's request and position, and whether it is the last of `ratio` tokens."""

    def __init__(self, batch: Batch, ratio: int) -> None:
        self._batch = batch
        self.requests = np.arange(len(batch)).repeat(batch.query_lens)
        self.positions = batch.positions()
        self.is_closing = self.positions % ratio == ratio - 1
        # A token that sees no compressed row reads the first, and its result is dropped.
        self.num_rows = np.maximum((self.positions + 1) // ratio, 1).astype(np.int32)

    def slots(self, requests: np.ndarray, rows: np.ndarray, rows_per_block: int) -> np.ndarray:
        """Return the slots of some requests' rows."""
        blocks = self._batch.block_table[requests, rows // rows_per_block]
        return blocks.astype(np.int64) * rows_per_block + rows % rows_per_block


class RowStep:
    """Holds the slots that a step writes, and what it has prepared for all layers of a group."""

    def __init__(self, device: Device, batch: Batch, slots: Tensor, ratio: int) -> None:
        self._device, self._batch, self._slots, self._ratio = device, batch, slots.long(), ratio
        self._is_uploaded = isinstance(batch, UploadedBatch)
        self._prepared: dict[Hashable, object] = {}

    def write(self, blocks: Tensor, rows: Tensor) -> None:
        blocks.flatten(0, -2).index_copy_(0, self._slots, rows)

    @cached_property
    def _places(self) -> TokenPlaces:
        return TokenPlaces(self._batch, self._ratio)

    def _once(self, key: Hashable, prepare: Callable[[], T]) -> T:
        if key not in self._prepared:
            self._prepared[key] = prepare()
        return cast(T, self._prepared[key])

    def _index(self, array: np.ndarray) -> Tensor:
        return self._device.upload(array, torch.int64)


class WindowStep(RowStep):
    """Serves a cache that has a row for each of the last tokens, and writes one for every token."""

    def attention(self, shape: AttentionShape) -> AttendPartly:
        """Return attention over each token's window."""
        if self._is_uploaded:
            return partial(attend_to_seen, self.windows)
        return self._once(shape, lambda: attend_to_contexts(self._device, shape, self._batch))

    @property
    def has_closing(self) -> bool:
        """Whether any token gives a compressed row."""
        return self._is_uploaded or bool(self._places.is_closing.any())

    def closing(self, by_token: Tensor) -> Tensor:
        """Return the entries of the tokens that give a compressed row. If uploaded, all do."""
        if self._is_uploaded:
            return by_token
        tokens = self._once("closing", lambda: self._index(np.flatnonzero(self._places.is_closing)))
        return by_token.index_select(0, tokens)

    @cached_property
    def windows(self) -> Seen:
        """The window of each closing token, oldest first. What lies before its text is hidden."""
        batch, size = self._batch, self._batch.block_size
        assert batch.window
        if isinstance(batch, UploadedBatch):
            back = torch.arange(-batch.window, 0, device=self._device.torch_device)
            seen = batch.device_context_lens[:, None] + back
            rows = seen.clamp(min=0)
            return Seen(
                batch.device_block_table.gather(1, rows // size) * size + rows % size, seen < 0
            )
        places, closing = self._places, self._places.is_closing
        positions = places.positions[closing, None] + np.arange(1 - batch.window, 1)
        slots = places.slots(places.requests[closing, None], positions.clip(min=0), size)
        return Seen(self._index(slots), self._device.upload(positions < 0, torch.bool))


class CompressedStep(RowStep):
    """Serves a cache that has a row for every `ratio` tokens, which the last of them writes.

    An uploaded batch counts rows. Any other counts tokens, as vLLM's does.
    """

    def attention(self, shape: AttentionShape, decode: PartialKernel) -> AttendPartly:
        """Return attention over all rows that are complete at each token."""
        if self._is_uploaded:
            return self._once(shape, lambda: decode(self._batch))
        return self._once(shape, lambda: attend_to_contexts(self._device, shape, self._by_rows()))

    def selection(self, kernel: SelectKernel) -> Select:
        """Return what gives the best of those rows for each token, followed by -1s."""
        if self._is_uploaded:
            return self._once(kernel, lambda: kernel(self._batch))
        return self._once(kernel, lambda: self._select_by_phase(kernel))

    def seen(self, selected: Tensor) -> Seen:
        """Return the slots of each token's selected rows."""
        if not self._is_uploaded:
            selected = selected[:, : self._places.num_rows.max()]
        hidden, size = selected < 0, self._rows_per_block
        rows = torch.where(hidden, selected[:, :1], selected).clamp_(min=0).long()
        table, starts = self._once("table", self._flat_table)
        columns = (rows // size).add_(starts)
        blocks = table.index_select(0, columns.flatten()).view_as(rows)
        return Seen(torch.add(rows % size, blocks, alpha=size), hidden)

    @property
    def _rows_per_block(self) -> int:
        return self._batch.block_size // (1 if self._is_uploaded else self._ratio)

    def _flat_table(self) -> tuple[Tensor, Tensor]:
        """Return the block table in one dimension, and where each token's part of it starts."""
        table = self._device.block_table_of(self._batch)
        if self._is_uploaded:
            requests = torch.arange(len(table), device=table.device)
        else:
            requests = self._index(self._places.requests)
        return table.flatten(), requests[:, None] * table.shape[1]

    def _by_rows(self) -> Batch:
        """Make a request of each run of tokens that see the same rows."""
        return self._runs(np.arange(self._batch.num_tokens), step=0, causal=False)

    def _select_by_phase(self, kernel: SelectKernel) -> Select:
        """Reorder the tokens into causal requests, in which each sees one row more than the last.

        At a ratio of 4, positions 8 to 15 see 2, 2, 2, 3, 3, 3, 3 and 4 rows. They become the
        requests (8, 12), (9, 13), (10, 14) and (11, 15).
        """
        places = self._places
        order = np.lexsort((places.positions % self._ratio, places.requests))
        select = kernel(self._runs(order, step=1, causal=True))
        there, back = self._index(order), self._index(order.argsort())

        def in_order(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
            found = select(query.index_select(0, there), weights.index_select(0, there), keys)
            return found.index_select(0, back)

        return in_order

    def _runs(self, order: np.ndarray, step: int, causal: bool) -> Batch:
        """Join tokens in this order for as long as each sees `step` more rows of the same text."""
        requests, num_rows = self._places.requests[order], self._places.num_rows[order]
        is_last = np.append((np.diff(requests) != 0) | (np.diff(num_rows) != step), True)
        last = np.flatnonzero(is_last)
        table = self._batch.block_table[requests[last]]
        query_lens = np.diff(last, prepend=-1)
        return Batch(query_lens, num_rows[last], table, self._rows_per_block, causal=causal)
