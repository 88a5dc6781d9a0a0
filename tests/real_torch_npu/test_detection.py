"""Telling the chip, from the name that the runtime gives the real torch_npu."""

import pytest

from ascend_overlay.devices.selection import current_selection
from tests.real_torch_npu.cann import take_notes
from tests.support.processes import overlay_on, python, refusal
from tests.support.real_torch_npu import stand_in_cann


def _label():
    return current_selection().label


def _is_initialised():
    import torch_npu

    return torch_npu.npu.is_initialized(), ("aclInit", 0) in take_notes()


@pytest.mark.parametrize(
    ("chip", "name"), [("310p", "Ascend 310P"), ("a2", "Ascend A2/A3"), ("a3", "Ascend A2/A3")]
)
def test_the_chip_is_told_with_this_process_still_fit_to_fork(with_card, chip, name):
    host = with_card(chip)
    assert host.call(_label) == f"npu ({name})"
    assert host.call(_is_initialised) == (False, False)
    assert host.on_card(_is_initialised) == (True, True)


def _start_method():
    from vllm.utils.system_utils import get_mp_context

    return get_mp_context().get_start_method()


def test_a_process_that_has_used_the_card_spawns_its_workers(with_card):
    host = with_card("310p")
    assert (host.call(_start_method), host.on_card(_start_method)) == ("fork", "spawn")


def test_an_unknown_chip_is_refused_by_name():
    code = "from ascend_overlay.devices.selection import current_device; current_device()"
    message = refusal(python(code, env=overlay_on("auto", **stand_in_cann("Ascend310B1"))))
    assert "The card is an Ascend310B1 (SoC version 240), which is not supported" in message
