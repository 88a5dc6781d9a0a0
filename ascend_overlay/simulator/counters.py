"""Counts the launches, traffic, copies and waits of this process on the simulated card."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.refusals import require

CONVERSION = "TransData"  # CANN's kernel, under whose name a conversion's bytes are counted


class _Thread(threading.local):
    is_replaying = False


_THREAD = _Thread()
_LOCK = threading.Lock()


@dataclass
class Tally:
    """Holds the counts since the last reset. docs/internals/simulator.md defines each."""

    launches: Counter[str] = field(default_factory=Counter)
    replayed: Counter[str] = field(default_factory=Counter)  # the kernels within graphs
    collectives: Counter[str] = field(default_factory=Counter)
    collective_bytes: Counter[str] = field(default_factory=Counter)
    bytes_read: Counter[str] = field(default_factory=Counter)
    bytes_written: Counter[str] = field(default_factory=Counter)
    flops: Counter[str] = field(default_factory=Counter)
    graph_updates: int = 0
    nz_matmuls: int = 0
    copies_to_device: int = 0
    copies_to_host: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    synchronizations: int = 0
    waits: int = 0
    drains: int = 0
    fewest_queued: int | None = None
    format_conversions: int = 0
    peak_memory: int = 0
    largest_allocation: int = 0
    largest_mask: int = 0

    @property
    def is_replaying(self) -> bool:
        return _THREAD.is_replaying

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Count the calling thread's launches as replayed, within a `with` block."""
        _THREAD.is_replaying = True
        try:
            yield
        finally:
            _THREAD.is_replaying = False

    def ran(self, name: str, read: int, written: int, flops: int = 0) -> None:
        """Count a kernel's launch, with its bytes and arithmetic."""
        with _LOCK:
            (self.replayed if _THREAD.is_replaying else self.launches)[name] += 1
            self.bytes_read[name] += read
            self.bytes_written[name] += written
            self.flops[name] += flops

    def launched(self, name: str, nbytes: int = 0) -> None:
        """Count a launch that only copies `nbytes`. A capture launches nothing."""
        if not CARD.is_capturing:
            self.ran(name, nbytes, nbytes)

    def converted(self, nbytes: int) -> None:
        """Count an implicit format conversion, which reads and writes `nbytes`."""
        self.format_conversions += 1
        if not CARD.is_capturing:
            self.bytes_read[CONVERSION] += nbytes
            self.bytes_written[CONVERSION] += nbytes

    def exchanged(self, collective: str, nbytes: int) -> None:
        """Count a collective, with the bytes that it takes and gives on this card."""
        self.collectives[collective] += 1
        if not CARD.is_capturing:
            self.collective_bytes[collective] += nbytes

    def waited(self, kernels_left: int) -> None:
        """Count a wait for unfinished work, after which the card still has `kernels_left`."""
        self.waits += 1
        self.drains += not kernels_left
        if self.fewest_queued is None or kernels_left < self.fewest_queued:
            self.fewest_queued = kernels_left

    def copied_to_device(self, nbytes: int) -> None:
        require(not CARD.is_capturing, "nothing can be copied from the host during a capture")
        self.copies_to_device += 1
        self.bytes_to_device += nbytes

    def copied_to_host(self, nbytes: int) -> None:
        require(not CARD.is_capturing, "nothing can be copied to the host during a capture")
        self.copies_to_host += 1
        self.bytes_to_host += nbytes


TALLY = Tally()


def snapshot() -> dict[str, Any]:
    """Return the counts since the last reset, as plain data."""
    by_name = {name: dict(+x) for name, x in vars(TALLY).items() if isinstance(x, Counter)}
    return vars(TALLY) | by_name | {"memory_allocated": CARD.allocated, "card": CARD.number}


def reset() -> None:
    """Start counting afresh. Memory in use stays in use, and is the new peak."""
    vars(TALLY).update(vars(Tally(peak_memory=CARD.allocated)))
