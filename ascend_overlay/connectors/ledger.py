"""The scheduler's account of its loans. A lent block is not reused, even if its request ends."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ascend_overlay.connectors.failure import CALLED_OFF
from ascend_overlay.connectors.groups import Blocks, ids_in
from ascend_overlay.connectors.loan import Receipt, Terms
from ascend_overlay.connectors.metrics import Direction, TransferStats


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
