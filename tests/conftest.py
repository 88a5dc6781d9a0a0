import dataclasses
import os

import pytest

from ascend_overlay import simulator
from ascend_overlay.simulator import counters
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.chips import CHIPS
from ascend_overlay.simulator.settings import read_settings
from tests.support.processes import LOOPBACK_ONLY

pytest_plugins = ["tests.support.resuming"]

# Children inherit this: loopback only, and no overlay unless a test asks for it.
for name in [name for name in os.environ if name.startswith("ASCEND_")]:
    del os.environ[name]
os.environ.update(LOOPBACK_ONLY)
# Else each of hundreds of interpreters would compile the overlay anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Several processes share few cores, where threads that spin while they wait slow all of them.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"


@pytest.fixture
def torch_npu(monkeypatch):
    """The stand-in, on a default card. Installing changes torch for good, so never at import."""
    simulator.install("310p")
    import torch
    import torch_npu

    monkeypatch.setattr(CARD, "settings", read_settings({}))
    monkeypatch.setattr(CARD, "allow_internal_format", True)
    torch.npu.set_device(0)
    torch.manual_seed(0)
    counters.reset()
    return torch_npu


@pytest.fixture
def a2_chip(torch_npu, monkeypatch):
    monkeypatch.setattr(CARD, "chip", CHIPS["a2"])
    monkeypatch.setattr(CARD, "allow_internal_format", False)


@pytest.fixture
def change_settings(torch_npu, monkeypatch):
    def change(**fields):
        monkeypatch.setattr(CARD, "settings", dataclasses.replace(CARD.settings, **fields))

    return change


@pytest.fixture
def cpu():
    from ascend_overlay.devices.cpu.device import Cpu

    device = Cpu()
    device.open(0)
    return device


@pytest.fixture
def npu(torch_npu):
    from ascend_overlay.devices.npu.ascend_310p.device import Ascend310P

    device = Ascend310P()
    device.open(0)
    return device


@pytest.fixture
def a2(a2_chip):
    from ascend_overlay.devices.npu.ascend_a2.device import AscendA2

    device = AscendA2()
    device.open(0)
    return device


@pytest.fixture(params=["cpu", "npu", "a2"])
def device(request):
    return request.getfixturevalue(request.param)
