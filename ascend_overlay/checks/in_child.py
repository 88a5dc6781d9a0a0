"""The tasks that `child` runs. Each imports what it needs, since that import may be the fault."""

import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from ascend_overlay.checks.child import describe
from ascend_overlay.errors import OverlayError
from ascend_overlay.torch_npu_loading import prepare


def hook_is_waiting() -> Iterator[bool]:
    yield any(finder.__module__ == "ascend_overlay.hook" for finder in sys.meta_path)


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
        raise OverlayError(str(error).partition(" `ascend-overlay doctor`")[0]) from None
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


def try_kernels(numbers: list[int] | None) -> Iterator[dict[str, Any]]:
    """First the device and all its cases. Then the outcome of each case named, or of all."""
    prepare()
    from ascend_overlay.devices.selftest import Selftest

    selftest = Selftest()
    yield {"device": selftest.describe_device(), "cases": [c.describe() for c in selftest.cases]}
    for number in range(len(selftest.cases)) if numbers is None else numbers:
        try:
            yield {"error": selftest.measure(selftest.cases[number])}
        except Exception as error:
            yield {"raised": describe(error), "usable": selftest.device_still_works()}
