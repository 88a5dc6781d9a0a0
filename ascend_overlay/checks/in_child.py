"""Holds the tasks that `child` runs. Each does its own imports, as one may be the fault."""

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from ascend_overlay.activation import active_overlay
from ascend_overlay.checks.child import describe
from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.early import prepare
from ascend_overlay.patching.index import find, load_index
from ascend_overlay.patching.record import Evidence
from ascend_overlay.settings import DEVICE, SKIP, is_switched_on


def hook_is_waiting() -> Iterator[bool]:
    yield any(finder.__module__ == "ascend_overlay.import_hooks" for finder in sys.meta_path)


def import_torch_bare() -> Iterator[str]:
    yield import_module("torch").__version__


def import_torch() -> Iterator[str]:
    prepare()
    yield from import_torch_bare()


def find_cards() -> Iterator[dict[str, Any]]:
    from ascend_overlay.devices.npu.detection import chip_of, detect_card

    try:
        card = detect_card()
    except OverlayError as error:  # less its advice to run doctor
        raise OverlayError(error.problem) from None
    try:
        chip = chip_of(card.soc_version, card.name)
    except OverlayError:
        chip = None
    yield card._asdict() | {"chip": chip}


def start_vllm() -> Iterator[str]:
    import_module("vllm.platforms").current_platform  # noqa: B018  (resolved when first read)
    from ascend_overlay.devices.selection import current_selection

    yield current_selection().label


def import_mooncake() -> Iterator[None]:
    import_module("mooncake.engine")
    import_module("mooncake.store")
    yield None


def run_probes(ids: list[str]) -> Iterator[tuple[bool, str]]:
    # A probe takes no card, and talks to no other host.
    os.environ.update({DEVICE: "cpu", SKIP: "", "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"})
    os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    prepare()  # leaves vLLM as it is, but lets torch load beside torch-npu
    if is_switched_on():  # as a worker does before it builds a layer
        import_module("vllm")
        active_overlay().patcher.apply_all()
    index = load_index()
    for patch_id in ids:
        evidence = find(index, patch_id).probe()
        if not isinstance(evidence, Evidence) or evidence.needed not in (True, False):
            raise TypeError(f"it returned {evidence!r}, not Evidence(True or False, text)")
        if not isinstance(evidence.detail, str) or not evidence.detail.strip():
            raise ValueError("its Evidence does not say what it saw")
        yield bool(evidence.needed), evidence.detail


def try_kernels(numbers: list[int] | None) -> Iterator[dict[str, Any]]:
    """Yield the device and all its cases, then the outcome of each case named, or of all."""
    prepare()
    from ascend_overlay.devices.verification.selftest import Selftest

    selftest = Selftest()
    yield {"device": selftest.describe_device(), "cases": [c.describe() for c in selftest.cases]}
    for number in range(len(selftest.cases)) if numbers is None else numbers:
        try:
            largest, seconds = selftest.measure(selftest.cases[number])
            yield {"error": largest, "seconds": seconds}
        except Exception as error:
            yield {"raised": describe(error), "usable": selftest.device_still_works()}
