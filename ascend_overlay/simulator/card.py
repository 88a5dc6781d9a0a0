"""The state of this process's one simulated card."""

from ascend_overlay.simulator.chips import Chip
from ascend_overlay.simulator.settings import Settings


class Card:
    chip: Chip
    settings: Settings
    allow_internal_format: bool

    def __init__(self) -> None:
        self.allocated = 0
        # torch's peak. The counters keep their own, so that neither reset disturbs the other.
        self.peak = 0

    def configure(self, chip: Chip, settings: Settings) -> None:
        self.chip = chip
        self.settings = settings
        self.allow_internal_format = chip.internal_format_by_default

    @property
    def free(self) -> int:
        return self.settings.memory_bytes - self.allocated


CARD = Card()
