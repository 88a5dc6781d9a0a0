import pytest

from ascend_overlay.devices.cpu import Cpu
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.chips import CHIPS


@pytest.fixture
def cpu():
    device = Cpu()
    device.open(0)
    return device


@pytest.fixture
def npu(torch_npu):
    from ascend_overlay.devices.npu.ascend_310p import Ascend310P

    device = Ascend310P()
    device.open(0)
    return device


@pytest.fixture
def a2(torch_npu, monkeypatch):
    from ascend_overlay.devices.npu.ascend_a2 import AscendA2

    monkeypatch.setattr(CARD, "chip", CHIPS["a2"])
    device = AscendA2()
    device.open(0)
    return device


@pytest.fixture(params=["cpu", "npu", "a2"])
def device(request):
    return request.getfixturevalue(request.param)
