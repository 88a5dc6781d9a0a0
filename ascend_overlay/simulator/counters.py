"""What this process has asked of the simulated card."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ascend_overlay.simulator.card import CARD


@dataclass
class Tally:
    launches: Counter[str] = field(default_factory=Counter)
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

    def copied_to_device(self, nbytes: int) -> None:
        self.copies_to_device += 1
        self.bytes_to_device += nbytes

    def copied_to_host(self, nbytes: int, *, blocking: bool) -> None:
        self.copies_to_host += 1
        self.bytes_to_host += nbytes
        self.synchronizations += blocking


TALLY = Tally()


def snapshot() -> dict[str, Any]:
    """The counts since the last reset, as plain data."""
    by_name = {"launches": dict(TALLY.launches), "collectives": dict(TALLY.collectives)}
    return vars(TALLY) | by_name | {"memory_allocated": CARD.allocated, "card": CARD.number}


def reset() -> None:
    """Start counting afresh. Memory in use stays in use, and is the new peak."""
    vars(TALLY).update(vars(Tally(peak_memory=CARD.allocated)))
