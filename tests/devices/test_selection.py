"""ASCEND_OVERLAY_DEVICE, and finding the chip."""

import pytest

from ascend_overlay.devices.npu.detection import chip_of
from ascend_overlay.errors import OverlayError
from tests.support.processes import last_line

SELECT = """
    import sys
    from ascend_overlay.devices.selection import current_selection
    from ascend_overlay.errors import OverlayError
    try:
        label = current_selection().label
    except OverlayError as error:
        print(error)
    else:
        assert "torch_npu" not in sys.modules or not sys.modules["torch_npu"].npu.is_initialized()
        print(label)
"""
# An installed torch_npu that plays a chip, so that the choice is made as on a real host.
PLAYING = """
import sys
from ascend_overlay import simulator
del sys.modules["torch_npu"]
simulator.install({!r})
"""


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({"ASCEND_OVERLAY_DEVICE": " CPU ", "ASCEND_RT_VISIBLE_DEVICES": "0"}, "cpu"),
        ({"ASCEND_OVERLAY_DEVICE": "npu"}, "An NPU is expected (ASCEND_OVERLAY_DEVICE=npu)"),
        ({"ASCEND_RT_VISIBLE_DEVICES": "0"}, "An NPU is expected (ASCEND_RT_VISIBLE_DEVICES"),
        (
            {"ASCEND_OVERLAY_DEVICE": "sim-310p", "ASCEND_OVERLAY_SIM_MEMORY_GIB": "much"},
            "ASCEND_OVERLAY_SIM_MEMORY_GIB",
        ),
    ],
)
def test_without_torch_npu(env, expected):
    assert last_line(SELECT, env=env).startswith(expected)


@pytest.mark.parametrize(
    ("torch_npu", "expected"),
    [
        pytest.param(PLAYING.format("310p"), "npu (Ascend 310P)", id="310p"),
        pytest.param(PLAYING.format("a2"), "npu (Ascend A2/A3)", id="a2"),
        ("raise ImportError('libhccl.so')", "torch_npu does not load (ImportError: libhccl.so)"),
        ("import os; os.abort()", "loading torch_npu ended its process with -6"),
    ],
)
def test_auto_asks_a_child_and_never_falls_back_to_the_host(tmp_path, torch_npu, expected):
    (tmp_path / "torch_npu.py").write_text(torch_npu)
    assert expected in last_line(SELECT, env={"PYTHONPATH": tmp_path})


def test_chips_by_soc_version():
    assert [chip_of(soc, "") for soc in (200, 205, 220, 225, 250, 256)] == ["310p"] * 2 + ["a2"] * 4
    for soc, name in (100, "Ascend910A"), (240, "Ascend310B1"), (260, "Ascend950"):
        with pytest.raises(OverlayError, match=rf"{name} \(SoC version {soc}\).*not supported"):
            chip_of(soc, name)
