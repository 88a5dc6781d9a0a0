"""Describes the requests that one call of a recurrent layer's kernel serves."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import Tensor

NULL_BLOCK = 0  # vLLM gives it to no request


@dataclass(frozen=True)
class StateBatch:
    """Holds each request's number of tokens, and the blocks of its state before and after them.

    The two differ where prefix caching leaves a checkpoint behind, and a kernel must not change
    that. A request whose source is the null block starts from zeros, whatever that block holds.
    Padding has the null block for both.

    Where drafts are verified, all requests have as many tokens, and `blocks` is [requests, tokens]:
    the state after each token is kept. Any of a request's blocks may be its source.
    """

    query_lens: np.ndarray
    sources: np.ndarray
    blocks: np.ndarray
    # `table` on the device, as int32. A kernel that is given it reads no other numbers, as a graph
    # would freeze the host's.
    on_device: Tensor | None = None

    def __len__(self) -> int:
        return len(self.query_lens)

    @property
    def table(self) -> np.ndarray:
        """Return the sources, and below them the blocks, with a column for each request."""
        return np.vstack((self.sources, self.blocks.T))

    def take(self, rows: slice | np.ndarray) -> Self:
        on_device = None if self.on_device is None else self.on_device[:, rows]
        return type(self)(self.query_lens[rows], self.sources[rows], self.blocks[rows], on_device)
