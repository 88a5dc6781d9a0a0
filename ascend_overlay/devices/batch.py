"""The host's description of the requests that one attention call serves."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

T = TypeVar("T")

# Masks and indices up to this size are built once a step. Beyond it each layer builds them anew,
# one at a time, so that memory never grows with the square of the context.
MAX_KEPT_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Batch:
    """One row a request. Its query tokens are packed in this order, and end its context."""

    query_lens: np.ndarray
    context_lens: np.ndarray  # the query tokens included
    block_table: np.ndarray
    block_size: int

    def __len__(self) -> int:
        return len(self.query_lens)

    @property
    def num_tokens(self) -> int:
        return int(self.query_lens.sum())

    def take(self, rows: slice | np.ndarray) -> "Batch":
        """Those rows, with no more of the block table than they use."""
        context_lens = self.context_lens[rows]
        width = -(-int(context_lens.max()) // self.block_size)
        table = self.block_table[rows, :width]
        return Batch(self.query_lens[rows], context_lens, table, self.block_size)

    def split_queries(self, max_lens: np.ndarray) -> "Batch":
        """Cut each request into pieces, each a request whose context ends where the piece does."""
        counts = -(-self.query_lens // max_lens)
        rows = np.repeat(np.arange(len(self)), counts)
        ends = np.minimum((_ordinals(counts) + 1) * max_lens[rows], self.query_lens[rows])
        starts = _ordinals(counts) * max_lens[rows]
        cached = (self.context_lens - self.query_lens)[rows]
        return Batch(ends - starts, cached + ends, self.block_table[rows], self.block_size)

    def positions(self) -> np.ndarray:
        """Where each query token stands in its context."""
        cached = self.context_lens - self.query_lens
        return np.repeat(cached, self.query_lens) + _ordinals(self.query_lens)

    def slots(self, positions: np.ndarray) -> np.ndarray:
        """The cache slots of `positions`, which has a row for each request."""
        blocks, offsets = np.divmod(positions, self.block_size)
        block_ids = np.take_along_axis(self.block_table, blocks, axis=1).astype(np.int64)
        return block_ids * self.block_size + offsets


def keep_if_small(builders: Sequence[Callable[[], T]], size: int) -> Callable[[], Iterable[T]]:
    """What `builders` build, for each layer to go through; `size` is their total in bytes."""
    if size > MAX_KEPT_BYTES:
        return lambda: (build() for build in builders)
    built = [build() for build in builders]
    return lambda: built


def _ordinals(counts: np.ndarray) -> np.ndarray:
    """0, 1, 0, 1, 2 for counts of 2 and 3."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
