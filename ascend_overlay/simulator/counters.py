"""Counts the launches, copies and synchronizations of this process on the simulated card."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.refusals import require


@dataclass
class Tally:
    """Holds the counts since the last reset. docs/simulator.md defines each."""

    launches: Counter[str] = field(default_factory=Counter)
    replayed: Counter[str] = field(default_factory=Counter)  # the kernels within graphs
    collectives: Counter[str] = field(default_factory=Counter)
    nz_matmuls: int = 0
    copies_to_device: int = 0
    copies_to_host: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    synchronizations: int = 0
    format_conversions: int = 0
    peak_memory: int = 0
    largest_allocation: int = 0
    largest_mask: int = 0

    def launched(self, name: str) -> None:
        """Count a kernel launch, and mark the card as busy."""
        self.launches[name] += 1
        CARD.is_busy = True

    def waited(self) -> None:
        """Count a synchronization, which is an error during a graph capture."""
        require(not CARD.is_capturing, "the host cannot wait for the card during a capture")
        self.synchronizations += 1
        CARD.is_busy = False

    def copied_to_device(self, nbytes: int) -> None:
        """Count a copy from the host, and a synchronization if the card is busy.

        torch_npu copies pageable memory only once the card has finished what is queued.
        """
        require(not CARD.is_capturing, "nothing can be copied from the host during a capture")
        self.copies_to_device += 1
        self.bytes_to_device += nbytes
        if CARD.is_busy:
            self.waited()

    def copied_to_host(self, nbytes: int, *, blocking: bool) -> None:
        """Count a copy to the host, and a synchronization if it blocks."""
        require(not CARD.is_capturing, "nothing can be copied to the host during a capture")
        self.copies_to_host += 1
        self.bytes_to_host += nbytes
        if blocking:
            self.waited()


TALLY = Tally()


def snapshot() -> dict[str, Any]:
    """Return the counts since the last reset, as plain data."""
    by_name = {name: dict(x) for name, x in vars(TALLY).items() if isinstance(x, Counter)}
    return vars(TALLY) | by_name | {"memory_allocated": CARD.allocated, "card": CARD.number}


def reset() -> None:
    """Start counting afresh. Memory in use stays in use, and is the new peak."""
    vars(TALLY).update(vars(Tally(peak_memory=CARD.allocated)))
    CARD.is_busy = False
