"""Blocks that the scheduler has lent to a worker's threads, for one transfer."""

import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ascend_overlay.connectors.failure import CALLED_OFF, TransferError
from ascend_overlay.connectors.groups import Blocks
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import Span


class Terms(NamedTuple):
    number: int
    blocks: Blocks
    waiting: str | None  # the request that vLLM holds back until these blocks are loaded


class Receipt(NamedTuple):
    """Says that a worker will not touch the loan's blocks again."""

    number: int
    error: str | None
    nbytes: int
    seconds: float


class Loan:
    """Only copies touch the blocks, and never the network. So it can end while a peer hangs."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms
        self.error: str | None = None
        self.is_over = False
        self.nbytes = 0
        self._changed = threading.Condition()
        self._copying = 0
        self._began = self._ended = time.monotonic()

    def ids(self, tensor: BlockBytes, positions: Iterable[int]) -> list[int]:
        table = self.terms.blocks[tensor.group]
        try:
            return [table[position] for position in positions]
        except KeyError as error:
            raise TransferError(f"the request has no block {error} in {tensor.layer}") from None

    def check_open(self) -> None:
        if self.is_over:
            raise TransferError(self.error or CALLED_OFF)

    def copy(self, move: Callable[[list[Span]], None], spans: list[Span]) -> None:
        with self._changed:
            self.check_open()
            self._copying += 1
        nbytes = 0
        try:
            move(spans)
            nbytes = sum(span.buffer.numel() for span in spans)
        finally:
            with self._changed:
                self._copying -= 1
                self.nbytes += nbytes
                self._changed.notify_all()

    def end(self, error: str | None = None) -> None:
        """The first word counts."""
        with self._changed:
            if not self.is_over:
                self.is_over, self.error, self._ended = True, error, time.monotonic()

    def wait_for_copies(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._copying)

    def receipt(self) -> Receipt | None:
        with self._changed:
            if not self.is_over or self._copying:
                return None
            return Receipt(self.terms.number, self.error, self.nbytes, self._ended - self._began)
