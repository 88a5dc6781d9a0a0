"""Transfer jobs, and the scheduler's record of the blocks that it has pinned for them."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ascend_overlay.connectors.cache_groups import Blocks, ids_in
from ascend_overlay.connectors.errors import CANCELLED, TransferError, TransferFailure
from ascend_overlay.connectors.metrics import Direction, TransferStats
from ascend_overlay.devices.interface import Event
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import Span

if TYPE_CHECKING:
    from vllm.v1.core.block_pool import BlockPool
    from vllm.v1.core.kv_cache_utils import KVCacheBlock


class TransferSpec(NamedTuple):
    """The blocks of one job, as the scheduler sends them to every worker."""

    job_id: int
    blocks: Blocks
    waiting_request_id: str | None  # which vLLM holds back until these blocks are loaded


class TransferResult(NamedTuple):
    """A worker's report that a job has ended, and that it will not touch the blocks again."""

    job_id: int
    error: TransferFailure | None
    nbytes: int
    seconds: float


class TransferJob:
    """One worker's access to pinned blocks, for one transfer.

    Only local copies touch the blocks, and never the network. So a job can end while a peer hangs.
    """

    def __init__(self, spec: TransferSpec) -> None:
        self.spec = spec
        self.error: TransferFailure | None = None
        self.is_finished = False
        self.copied: Counter[str] = Counter()  # bytes, by layer
        self._changed = threading.Condition()
        self._copying = 0
        self._began = self._ended = time.monotonic()
        self._events: dict[str | None, Event] = {}  # by layer; None stands for all others

    @property
    def nbytes(self) -> int:
        with self._changed:
            return self.copied.total()

    def order_after(self, event: Event | None, layers: Iterable[str | None] = (None,)) -> None:
        """Make later copies of these layers wait for `event`, which is on the model's stream.

        A layer keeps its own event, so its copies run beside the layers that follow.
        """
        if event is not None:
            self._events.update(dict.fromkeys(layers, event))

    def ids(self, tensor: BlockBytes, positions: Iterable[int]) -> list[int]:
        """Return the ids of the blocks at `positions` in the group of `tensor`."""
        table = self.spec.blocks[tensor.group]
        try:
            return [table[position] for position in positions]
        except KeyError as error:
            raise TransferError(f"the request has no block {error} in {tensor.layer}") from None

    def check_open(self) -> None:
        """Raise if the job has ended."""
        if self.is_finished:
            raise TransferError(self.error or CANCELLED)

    def copy(self, move: Callable[[list[Span]], None], spans: list[Span]) -> None:
        """Run a gather or a scatter, during which the job reports no result."""
        # This thread waits, and not the transfers' stream, where other jobs would queue behind.
        for event in {self._events.get(x.tensor.layer, self._events.get(None)) for x in spans}:
            if event is not None:
                event.synchronize()
        with self._changed:
            self.check_open()
            self._copying += 1
        moved: list[Span] = []
        try:
            move(spans)
            moved = spans
        finally:
            with self._changed:
                self._copying -= 1
                for span in moved:
                    self.copied[span.tensor.layer] += span.buffer.numel()
                self._changed.notify_all()

    def end(self, error: TransferFailure | None = None) -> None:
        """End the job. Later calls are ignored, so the first error is kept."""
        with self._changed:
            if not self.is_finished:
                self.is_finished, self.error, self._ended = True, error, time.monotonic()

    def wait_for_copies(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._copying)

    def result(self) -> TransferResult | None:
        """Return the result, or None until the job has ended and its copies are done."""
        with self._changed:
            if not self.is_finished or self._copying:
                return None
            return TransferResult(
                self.spec.job_id, self.error, self.nbytes, self._ended - self._began
            )


@dataclass
class _PinnedJob:
    pinned: list["KVCacheBlock"]
    direction: Direction
    on_finished: Callable[[TransferFailure | None], None]
    results: list[TransferResult] = field(default_factory=list)


class PinnedBlockTracker:
    """Keeps the blocks of running jobs from being reused, even after their request has ended."""

    def __init__(self, block_pool: "BlockPool", workers: int) -> None:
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
        on_finished: Callable[[TransferFailure | None], None],
        waiting: str | None = None,
    ) -> TransferSpec:
        """Pin `blocks` for a new job.

        Once every worker has reported, they are freed and `on_finished` is called with the first
        error.
        """
        spec = TransferSpec(next(self._job_ids), blocks, waiting)
        pinned = [self._pool.blocks[block] for block in ids_in(blocks)]
        self._pool.touch(pinned)
        self._entries[spec.job_id] = _PinnedJob(pinned, direction, on_finished)
        self._count_pinned(len(pinned))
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
        self._count_pinned(-len(entry.pinned))
        errors = [result.error for result in entry.results if result.error]
        real_errors = [error for error in errors if not error.is_cancelled]
        error = next(iter(real_errors or errors), None)
        self._stats.add(
            entry.direction,
            bytes=sum(result.nbytes for result in entry.results),
            seconds=max(result.seconds for result in entry.results),
            transfers=error is None,
            failures=bool(real_errors),
        )
        entry.on_finished(error)

    def _count_pinned(self, blocks: int) -> None:
        self._held += blocks
        self._stats.set_blocks_held(self._held)
