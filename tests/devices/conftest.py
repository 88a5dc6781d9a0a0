import pytest

from ascend_overlay.devices.cpu import Cpu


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
def a2(a2_chip):
    from ascend_overlay.devices.npu.ascend_a2 import AscendA2

    device = AscendA2()
    device.open(0)
    return device


@pytest.fixture(params=["cpu", "npu", "a2"])
def device(request):
    return request.getfixturevalue(request.param)
