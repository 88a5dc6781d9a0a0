"""Describes, on the host, the requests that one kernel call serves."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
from torch import Tensor

from ascend_overlay.math_utils import cdiv

T = TypeVar("T")

# Masks and indices up to this size are built once a step. Beyond it each layer builds them anew,
# one at a time, so that memory never grows with the square of the context.
MAX_KEPT_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Batch:
    """Holds a row for each request. Query tokens are packed in this order, and end a context."""

    query_lens: np.ndarray
    context_lens: np.ndarray  # the query tokens included
    block_table: np.ndarray
    block_size: int
    window: int | None = None  # how many tokens each sees, up to and including itself
    causal: bool = True  # else each also sees all that follow it in its context

    def __len__(self) -> int:
        return len(self.query_lens)

    @property
    def num_tokens(self) -> int:
        return int(self.query_lens.sum())

    def take(self, rows: slice | np.ndarray) -> Self:
        """Return those rows, with no more of the block table than they use."""
        context_lens = self.context_lens[rows]
        width = cdiv(int(context_lens.max()), self.block_size)
        table = self.block_table[rows, :width]
        return self._with(self.query_lens[rows], context_lens, table)

    def split_queries(self, max_lens: np.ndarray) -> Self:
        """Cut each request into pieces, each a request. A causal context ends with its piece.

        With at most 2 tokens a piece, a query of 5 in a context of 9 becomes queries of 2, 2 and 1
        in contexts of 6, 8 and 9, all with the same blocks.
        """
        counts = cdiv(self.query_lens, max_lens)
        rows = np.repeat(np.arange(len(self)), counts)
        ends = np.minimum((ordinals(counts) + 1) * max_lens[rows], self.query_lens[rows])
        starts = ordinals(counts) * max_lens[rows]
        cached = (self.context_lens - self.query_lens)[rows]
        context_lens = cached + ends if self.causal else self.context_lens[rows]
        return self._with(ends - starts, context_lens, self.block_table[rows])

    def one_token_a_row(self) -> Self:
        """Make each query token a request of its own, which a decode kernel serves."""
        if self.num_tokens == len(self):
            return self
        return self.split_queries(np.ones_like(self.query_lens))

    def split_at_first_block_boundary(self, wanted: np.ndarray) -> Self:
        """Cut each `wanted` request in two where its query first enters another block.

        With blocks of 128, a query at positions 100 to 299 becomes 100 to 127, and 128 to 299.
        """
        cached = self.context_lens - self.query_lens
        to_boundary = -cached % self.block_size
        is_cut = wanted & (to_boundary > 0) & (to_boundary < self.query_lens)
        rows = np.repeat(np.arange(len(self)), 1 + is_cut)
        is_second = ordinals(1 + is_cut) == 1
        boundary = (cached + to_boundary)[rows]
        starts = np.where(is_second, boundary, cached[rows])
        ends = np.where(is_cut[rows] & ~is_second, boundary, self.context_lens[rows])
        return self._with(ends - starts, ends, self.block_table[rows])

    def within_window(self) -> Self:
        """Drop the leading blocks that no query sees. vLLM may have given those to others."""
        if self.window is None:
            return self
        unseen = self.context_lens - self.query_lens - self.window + 1
        dropped = unseen.clip(min=0) // self.block_size
        context_lens = self.context_lens - dropped * self.block_size
        columns = dropped[:, None] + np.arange(cdiv(context_lens.max(), self.block_size))
        last = (self.context_lens[:, None] - 1) // self.block_size
        table = np.take_along_axis(self.block_table, np.minimum(columns, last), axis=1)
        return self._with(self.query_lens, context_lens, table)

    def positions(self) -> np.ndarray:
        """Return where each query token stands in its context."""
        cached = self.context_lens - self.query_lens
        return np.repeat(cached, self.query_lens) + ordinals(self.query_lens)

    def slots(self, positions: np.ndarray) -> np.ndarray:
        """Return the cache slots of `positions`, which has a row for each request."""
        blocks, offsets = np.divmod(positions, self.block_size)
        block_ids = np.take_along_axis(self.block_table, blocks, axis=1).astype(np.int64)
        return block_ids * self.block_size + offsets

    def _with(self, query_lens: np.ndarray, context_lens: np.ndarray, table: np.ndarray) -> Self:
        return replace(self, query_lens=query_lens, context_lens=context_lens, block_table=table)


class PackedBatch(Batch):
    """Holds requests with no cache. Each one's table entry is the row of K at which it starts."""

    @classmethod
    def of(cls, lengths: np.ndarray, causal: bool) -> Self:
        starts = lengths.cumsum() - lengths
        return cls(lengths, lengths, starts[:, None], int(lengths.max()), causal=causal)

    def slots(self, positions: np.ndarray) -> np.ndarray:
        return self.block_table + positions


@dataclass(frozen=True, kw_only=True)
class UploadedBatch(Batch):
    """Holds decodes whose lengths and table are on the device already, as int32.

    A graph may hold it, so a kernel must read those, or take `context_lens` anew at each replay.
    """

    device_context_lens: Tensor
    device_block_table: Tensor

    def within_window(self) -> Self:
        return self  # it was cut before it was uploaded


def keep_if_small(builders: Sequence[Callable[[], T]], size: int) -> Callable[[], Iterable[T]]:
    """Return a function that gives what `builders` build, anew each time if `size` is large."""
    if size > MAX_KEPT_BYTES:
        return lambda: (build() for build in builders)
    built = [build() for build in builders]
    return lambda: built


def ordinals(counts: np.ndarray) -> np.ndarray:
    """Number the members of each group from 0: counts of 2 and 3 give 0, 1, 0, 1, 2."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
