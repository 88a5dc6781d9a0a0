"""Turns ASCEND_OVERLAY_DEVICE into a device. Nothing else knows whether it is simulated."""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ascend_overlay import simulator
from ascend_overlay.devices.cpu import Cpu
from ascend_overlay.devices.interface import Device
from ascend_overlay.errors import OverlayError
from ascend_overlay.settings import DEVICE, read_settings


class Selection(NamedTuple):
    device: Device
    label: str  # for the start-up log


def current_device() -> Device:
    return current_selection().device


@cache
def current_selection() -> Selection:
    choice = read_settings().device
    if choice == "cpu":
        return Selection(Cpu(), choice)
    if choice.startswith("sim-"):
        try:
            simulator.install(choice.removeprefix("sim-"))
        except ValueError as error:
            raise OverlayError(str(error)) from None
        return Selection(_npu(f"{DEVICE}={choice}"), f"{choice} (simulated, no card)")
    sign = f"{DEVICE}=npu" if choice == "npu" else _sign_of_ascend()
    if sign is None:
        return Selection(Cpu(), "cpu (no Ascend device found)")
    device = _npu(sign)
    return Selection(device, f"npu ({device.name})")


def _sign_of_ascend() -> str | None:
    if card := next(Path("/dev").glob("davinci*"), None):
        return f"{card} exists"
    if "ASCEND_RT_VISIBLE_DEVICES" in os.environ:
        return "ASCEND_RT_VISIBLE_DEVICES is set"
    return "torch-npu is installed" if find_spec("torch_npu") else None


def _npu(why: str) -> Device:
    try:
        from ascend_overlay.devices.npu.ascend_310p import Ascend310P
    except (ImportError, OSError, RuntimeError) as error:
        raise OverlayError(
            f"An NPU is expected ({why}), but torch_npu does not load: {error}. Install "
            "'ascend-overlay[npu]' and source CANN's set_env.sh, or, to do without a card, set "
            f"{DEVICE} to cpu or sim-310p."
        ) from error
    return Ascend310P()
