"""Holds the state of the one simulated card that this process uses."""

import os
import threading

from ascend_overlay.simulator.chips import Chip
from ascend_overlay.simulator.settings import Settings, visible_cards


class Card:
    """Tracks the card's chip, settings, memory use and runtime state."""

    chip: Chip
    settings: Settings
    allow_internal_format: bool

    def __init__(self) -> None:
        self.allocated = 0
        # torch's peak. The counters keep their own, so that neither reset disturbs the other.
        self.peak = 0
        self.index = 0  # among the visible cards
        self.number = 0  # on the host
        self.has_values, self.takes_shortcuts = True, False  # see `shapes_only`
        self.may_overfill = False  # to learn by how much a model is too large
        self.capturing_thread: int | None = None
        self.pid = os.getpid()  # kept, as every allocation asks
        self._started_by: int | None = None

    def configure(self, chip: Chip, settings: Settings) -> None:
        """Choose the chip and the settings, before the card is first used."""
        self.chip = chip
        self.settings = settings
        self.allow_internal_format = chip.internal_format_by_default

    @property
    def free(self) -> int:
        """Return the number of bytes that are not allocated."""
        return self.settings.memory_bytes - self.allocated

    @property
    def is_capturing(self) -> bool:
        """Return whether the calling thread is capturing a graph."""
        return self.capturing_thread == threading.get_ident()

    @property
    def is_started(self) -> bool:
        return self._started_by == self.pid

    @property
    def is_in_bad_fork(self) -> bool:
        """Return whether this process was forked from one that had started the runtime."""
        return self._started_by not in (None, self.pid)

    def start(self, index: int | None = None) -> None:
        """Start the runtime on the visible card `index`, by default 0, unless it has started."""
        if self._started_by == self.pid and index in (None, self.index):
            return
        if self.is_in_bad_fork:
            raise RuntimeError(
                "Cannot re-initialize NPU in forked subprocess. Use the 'spawn' start method "
                "(simulated NPU)"
            )
        index = index or 0
        visible = visible_cards(os.environ)
        if not 0 <= index < len(visible):
            raise RuntimeError(f"{len(visible)} cards are visible, and no npu:{index}")
        if self.is_started:
            raise RuntimeError(f"this process uses npu:{self.index}, and no npu:{index}")
        self.index = index
        self.number = visible[index]
        self._started_by = self.pid


CARD = Card()
os.register_at_fork(after_in_child=lambda: setattr(CARD, "pid", os.getpid()))
