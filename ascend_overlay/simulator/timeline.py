"""Tracks the order of the card's work: what each stream has waited for, and what the host has.

Work is computed as it is launched. It counts as unfinished until the host has waited for it, so
that whatever relies on it too early can be found. Importing this module does not import torch.
"""

import bisect
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.refusals import Refusal, require

# How long a thread lets another one take to record the event at which a stream has stalled.
_STALL_SECONDS = 60

LOCK = threading.RLock()
STALL_ENDED = threading.Condition(LOCK)

# For each stream, how many of its tasks are known to come before some moment.
Clock = dict["Queue", int]


@dataclass(slots=True)
class Mark:
    """Names one task by its stream and its position there, counted from 1."""

    queue: "Queue"
    tick: int
    name: str


@dataclass
class Stall:
    """Holds work that cannot go on until an ExternalEvent is recorded."""

    rest: Iterator[object]  # yields each event that it must wait for
    thread: int
    event: object = None


class Transfer(Protocol):
    """Is a non-blocking copy between the card and the host."""

    mark: Mark

    def finish(self) -> None: ...


class Queue:
    """Holds the state of one stream."""

    def __init__(self) -> None:
        self.tick = 0  # tasks launched
        self.done = 0  # tasks that the host has waited for
        self.kernels: list[int] = []  # the ticks of the unfinished tasks that are kernels
        self.after: Clock = {}
        self.stall: Stall | None = None
        # Other streams' uses of memory that has gone back to this stream's allocator.
        self.freed: list[Mark] = []

    def advance(self, name: str, is_kernel: bool = False) -> Mark:
        """Add a task. The caller holds LOCK."""
        self.tick += 1
        if is_kernel:
            self.kernels.append(self.tick)
        _UNFINISHED.add(self)
        return Mark(self, self.tick, name)

    def clock(self) -> Clock:
        """Return all that comes before the stream's next task."""
        with LOCK:
            return {**self.after, self: self.tick}

    def join(self, clock: Clock) -> None:
        """Order the stream's later tasks after `clock`."""
        with LOCK:
            for queue, tick in clock.items():
                self.after[queue] = max(self.after.get(queue, 0), tick)

    def follows(self, mark: Mark) -> bool:
        """Return whether the stream's next task is sure to run after that one."""
        other, tick = mark.queue, mark.tick
        return other is self or tick <= other.done or tick <= self.after.get(other, 0)

    def require_running(self) -> None:
        """Wait while another thread has the stream stalled, and reject a stall that cannot end."""
        if self.stall is None or (THREAD.queue is self and TALLY.is_replaying):
            return
        with LOCK:
            if self.stall and self.stall.thread != threading.get_ident():
                STALL_ENDED.wait_for(lambda: self.stall is None, _STALL_SECONDS)
            if self.stall is None:
                return
            self.stall = None  # so that the process can go on after the error
            STALLED.discard(self)
        raise Refusal(
            "the stream is stalled at an ExternalEvent that nothing has recorded. A card would "
            "hang if the record waits for this call; finish the graph's updates first"
        )


class _Thread(threading.local):
    def __init__(self) -> None:
        self.queue = DEFAULT


DEFAULT = Queue()
THREAD = _Thread()
TRANSFERS: list[Transfer] = []  # unfinished, in the order of their launch
_UNFINISHED: set[Queue] = set()
STALLED: set[Queue] = set()


def is_finished(clock: Clock) -> bool:
    return all(tick <= queue.done for queue, tick in clock.items())


def finish(clock: Clock) -> None:
    """Let the host know that the work before `clock` is done, and complete its copies."""
    with LOCK:
        for queue, tick in clock.items():
            queue.done = max(queue.done, tick)
            del queue.kernels[: bisect.bisect_right(queue.kernels, queue.done)]
            if queue.done == queue.tick:
                _UNFINISHED.discard(queue)
        for transfer in [each for each in TRANSFERS if each.mark.tick <= each.mark.queue.done]:
            TRANSFERS.remove(transfer)
            transfer.finish()


def wait(clock: Clock) -> None:
    """Make the host wait for the work before `clock`, and count that."""
    require(not CARD.is_capturing, "the host cannot wait for the card during a capture")
    with LOCK:
        TALLY.synchronizations += 1
        if not is_finished(clock):
            finish(clock)
            TALLY.waited(kernels_left=sum(len(queue.kernels) for queue in _UNFINISHED))


def wait_for_stream(queue: Queue | None = None) -> None:
    """Make the host wait for a stream, by default the current one."""
    queue = queue or THREAD.queue
    queue.require_running()
    wait(queue.clock())


def wait_before_upload() -> None:
    """Wait for the current stream if it has work, as a copy from pageable memory does."""
    clock = THREAD.queue.clock()
    if not is_finished(clock):
        wait(clock)
        # That count leaves out work that was launched before the counters were reset.
        TALLY.synchronizations -= not TALLY.launches


def wait_for_card() -> None:
    """Make the host wait for every stream."""
    for queue in list(STALLED):
        queue.require_running()
    with LOCK:
        wait({queue: queue.tick for queue in _UNFINISHED})
