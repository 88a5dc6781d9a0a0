"""ASCEND_OVERLAY_DEVICE, on a host without a card."""

import pytest

from tests.support.processes import last_line

SELECT = """
    from ascend_overlay.devices.selection import current_selection
    from ascend_overlay.errors import OverlayError
    try:
        print(current_selection().label)
    except OverlayError as error:
        print(error)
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
def test_selection(env, expected):
    assert last_line(SELECT, env=env).startswith(expected)


def test_a_torch_npu_that_does_not_load_is_an_error_not_the_host(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: not found')")
    message = last_line(SELECT, env={"PYTHONPATH": tmp_path})
    assert "(torch-npu is installed), but torch_npu does not load: libhccl.so" in message
