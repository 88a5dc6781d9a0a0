"""The scheduler's account of its loans. A lent block is not reused, even if its request ends."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ascend_overlay.connectors.cache_groups import Blocks, ids_in
from ascend_overlay.connectors.errors import CALLED_OFF, TransferError
from ascend_overlay.connectors.metrics import Direction, TransferStats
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


@dataclass
class _Entry:
    pinned: list[Any]
    direction: Direction
    settled: Callable[[str | None], None]
    receipts: list[Receipt] = field(default_factory=list)


class Ledger:
    def __init__(self, block_pool: Any, workers: int) -> None:
        self._pool, self._workers = block_pool, workers
        self._numbers = itertools.count()
        self._entries: dict[int, _Entry] = {}
        self._held = 0
        self._stats = TransferStats()

    def __len__(self) -> int:
        return len(self._entries)

    def lend(
        self,
        blocks: Blocks,
        direction: Direction,
        settled: Callable[[str | None], None],
        waiting: str | None = None,
    ) -> Terms:
        """`settled` is called with the first error, once every worker has given them back."""
        terms = Terms(next(self._numbers), blocks, waiting)
        pinned = [self._pool.blocks[block] for block in ids_in(blocks)]
        self._pool.touch(pinned)
        self._entries[terms.number] = _Entry(pinned, direction, settled)
        self._hold(len(pinned))
        return terms

    def take(self, receipts: Iterable[Receipt]) -> None:
        for receipt in receipts:
            entry = self._entries[receipt.number]
            entry.receipts.append(receipt)
            if len(entry.receipts) == self._workers:
                self._settle(self._entries.pop(receipt.number))

    def count_failure(self, direction: Direction) -> None:
        self._stats.add(direction, failures=1)

    def take_stats(self) -> TransferStats:
        stats, self._stats = self._stats, TransferStats()
        return stats

    def _settle(self, entry: _Entry) -> None:
        self._pool.free_blocks(reversed(entry.pinned))  # a prefix's end is evicted first
        self._hold(-len(entry.pinned))
        errors = [receipt.error for receipt in entry.receipts if receipt.error]
        error = min(errors, key=lambda text: text == CALLED_OFF, default=None)
        self._stats.add(
            entry.direction,
            bytes=sum(receipt.nbytes for receipt in entry.receipts),
            seconds=max(receipt.seconds for receipt in entry.receipts),
            transfers=error is None,
            failures=error not in (None, CALLED_OFF),
        )
        entry.settled(error)

    def _hold(self, blocks: int) -> None:
        self._held += blocks
        self._stats.set_blocks_held(self._held)
