"""Turns ASCEND_OVERLAY_DEVICE into a device. Nothing else knows whether it is simulated."""

import os
from functools import cache
from typing import NamedTuple

from ascend_overlay import simulator
from ascend_overlay.devices.cpu.device import Cpu
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.npu.detection import chip_of, detect_card
from ascend_overlay.environment import sign_of_ascend
from ascend_overlay.errors import OverlayError
from ascend_overlay.settings import DEVICE, read_settings

# Saves the engine and each worker from asking again. A worker still checks its own card.
_DETECTED = "_ASCEND_OVERLAY_CHIP"


class Selection(NamedTuple):
    """Holds the device of this process, and how it was chosen."""

    device: Device
    choice: str  # a value of ASCEND_OVERLAY_DEVICE, but never `auto`
    note: str = ""

    @property
    def label(self) -> str:
        """The choice with its note, for the start-up log."""
        return f"{self.choice} ({self.note})" if self.note else self.choice


def current_device() -> Device:
    """Return the device of this process. Only `open` touches its runtime."""
    return current_selection().device


@cache
def current_selection() -> Selection:
    choice = read_settings().device
    if choice == "cpu":
        return Selection(Cpu(), choice)
    if choice.startswith("sim-"):
        chip = choice.removeprefix("sim-")
        try:
            simulator.install(chip)
        except ValueError as error:
            raise OverlayError(str(error)) from None
        return Selection(_npu(chip), choice, "simulated, no card")
    sign = f"{DEVICE}=npu" if choice == "npu" else sign_of_ascend()
    if sign is None:
        return Selection(Cpu(), "cpu", "no Ascend device found")
    device = _npu(_detect_chip(sign))
    return Selection(device, "npu", device.name)


def _detect_chip(why: str) -> str:
    if _DETECTED not in os.environ:
        try:
            card = detect_card()
        except OverlayError as error:
            raise OverlayError(f"An NPU is expected ({why}). {error}") from None
        os.environ[_DETECTED] = chip_of(card.soc_version, card.name)
    return os.environ[_DETECTED]


def _npu(chip: str) -> Device:
    from ascend_overlay.devices.npu.ascend_310p.device import Ascend310P
    from ascend_overlay.devices.npu.ascend_a2.device import AscendA2

    return {kind.chip: kind for kind in (Ascend310P, AscendA2)}[chip]()
