"""The scheduler's account of its loans. A lent block is not reused, even if its request ends."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ascend_overlay.connectors.cache_groups import Blocks, ids_in
from ascend_overlay.connectors.errors import CANCELLED, TransferError
from ascend_overlay.connectors.metrics import Direction, TransferStats
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import Span


class TransferSpec(NamedTuple):
    job_id: int
    blocks: Blocks
    waiting_request_id: str | None  # the request that vLLM holds back until these blocks are loaded


class TransferResult(NamedTuple):
    """Says that a worker will not touch the loan's blocks again."""

    job_id: int
    error: str | None
    nbytes: int
    seconds: float


class TransferJob:
    """Only copies touch the blocks, and never the network. So it can end while a peer hangs."""

    def __init__(self, spec: TransferSpec) -> None:
        self.spec = spec
        self.error: str | None = None
        self.is_finished = False
        self.nbytes = 0
        self._changed = threading.Condition()
        self._copying = 0
        self._began = self._ended = time.monotonic()

    def ids(self, tensor: BlockBytes, positions: Iterable[int]) -> list[int]:
        table = self.spec.blocks[tensor.group]
        try:
            return [table[position] for position in positions]
        except KeyError as error:
            raise TransferError(f"the request has no block {error} in {tensor.layer}") from None

    def check_open(self) -> None:
        if self.is_finished:
            raise TransferError(self.error or CANCELLED)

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
            if not self.is_finished:
                self.is_finished, self.error, self._ended = True, error, time.monotonic()

    def wait_for_copies(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._copying)

    def result(self) -> TransferResult | None:
        with self._changed:
            if not self.is_finished or self._copying:
                return None
            return TransferResult(
                self.spec.job_id, self.error, self.nbytes, self._ended - self._began
            )


@dataclass
class _PinnedJob:
    pinned: list[Any]
    direction: Direction
    on_finished: Callable[[str | None], None]
    results: list[TransferResult] = field(default_factory=list)


class PinnedBlockTracker:
    def __init__(self, block_pool: Any, workers: int) -> None:
        self._pool, self._workers = block_pool, workers
        self._job_ids = itertools.count()
        self._entries: dict[int, _PinnedJob] = {}
        self._held = 0
        self._stats = TransferStats()

    def __len__(self) -> int:
        return len(self._entries)

    def pin(
        self,
        blocks: Blocks,
        direction: Direction,
        on_finished: Callable[[str | None], None],
        waiting: str | None = None,
    ) -> TransferSpec:
        """`settled` is called with the first error, once every worker has given them back."""
        spec = TransferSpec(next(self._job_ids), blocks, waiting)
        pinned = [self._pool.blocks[block] for block in ids_in(blocks)]
        self._pool.touch(pinned)
        self._entries[spec.job_id] = _PinnedJob(pinned, direction, on_finished)
        self._hold(len(pinned))
        return spec

    def add_results(self, results: Iterable[TransferResult]) -> None:
        for result in results:
            entry = self._entries[result.job_id]
            entry.results.append(result)
            if len(entry.results) == self._workers:
                self._finish(self._entries.pop(result.job_id))

    def count_failure(self, direction: Direction) -> None:
        self._stats.add(direction, failures=1)

    def take_stats(self) -> TransferStats:
        stats, self._stats = self._stats, TransferStats()
        return stats

    def _finish(self, entry: _PinnedJob) -> None:
        self._pool.free_blocks(reversed(entry.pinned))  # a prefix's end is evicted first
        self._hold(-len(entry.pinned))
        errors = [result.error for result in entry.results if result.error]
        error = min(errors, key=lambda text: text == CANCELLED, default=None)
        self._stats.add(
            entry.direction,
            bytes=sum(result.nbytes for result in entry.results),
            seconds=max(result.seconds for result in entry.results),
            transfers=error is None,
            failures=error not in (None, CANCELLED),
        )
        entry.on_finished(error)

    def _hold(self, blocks: int) -> None:
        self._held += blocks
        self._stats.set_blocks_held(self._held)
