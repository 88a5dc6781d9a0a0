"""The simulator's streams, events and pinned memory, beside the real torch_npu's."""

import inspect
import operator

import pytest
import torch

from ascend_overlay.simulator import counters
from tests.real_torch_npu.cann import take_counts

CLASSES = {
    "Stream": ("wait_event", "wait_stream", "record_event", "query", "synchronize"),
    "Event": ("record", "wait", "query", "synchronize"),
    "ExternalEvent": ("record", "wait", "reset"),
}
FUNCTIONS = (
    *("current_stream", "default_stream", "set_stream", "stream"),
    *("graph", "is_current_stream_capturing"),
    *(f"graph_task_{kind}_{end}" for kind in ("group", "update") for end in ("begin", "end")),
    *CLASSES,
    *(f"{name}.{method}" for name, methods in CLASSES.items() for method in methods),
)


def _signatures():
    def parameters(name):
        found = inspect.signature(operator.attrgetter(name)(torch.npu)).parameters.values()
        return [(x.name, x.kind, x.default) for x in found if x.kind is not x.VAR_KEYWORD]

    return {name: parameters(name) for name in FUNCTIONS}


def test_the_simulator_has_the_real_signatures(with_card, torch_npu):
    assert _signatures() == with_card("a2").on_card(_signatures)


def _pinned(size, dtype=torch.float32):
    return torch.zeros(size, dtype=dtype, pin_memory=True)


def _on_two_streams(x):
    side = torch.npu.Stream()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        x.to("cpu", non_blocking=True)
        x.record_stream(side)
    side.record_event().wait()


ACTIONS = {
    "from pinned": lambda x: x.copy_(_pinned(4), non_blocking=True),
    "from a part of pinned": lambda x: x.copy_(_pinned(8)[4:], non_blocking=True),
    "from pinned, to a new tensor": lambda x: _pinned(4).to("npu", non_blocking=True),
    "from pinned, blocking": lambda x: x.copy_(_pinned(4)),
    "from pinned, strided": lambda x: x.copy_(_pinned(8)[::2], non_blocking=True),
    "from pinned, cast": lambda x: x.copy_(_pinned(4, torch.float16), non_blocking=True),
    "from pageable": lambda x: x.copy_(torch.zeros(4), non_blocking=True),
    "to pinned": lambda x: _pinned(4).copy_(x, non_blocking=True),
    "to a new tensor": lambda x: x.to("cpu", non_blocking=True),
    "to pinned, blocking": lambda x: _pinned(4).copy_(x),
    "to pinned, strided": lambda x: _pinned(8)[::2].copy_(x, non_blocking=True),
    "to pinned, cast": lambda x: _pinned(4, torch.float16).copy_(x, non_blocking=True),
    "to pageable": lambda x: torch.zeros(4).copy_(x, non_blocking=True),
    "two streams": _on_two_streams,
    "an event": lambda x: torch.npu.current_stream().record_event().synchronize(),
}


def _simulated_waits():
    waits = counters.snapshot()["waits"]
    counters.reset()
    return waits


def _real_waits():
    return take_counts().waits


def _which_wait(take_waits):
    found = {}
    for name, action in ACTIONS.items():
        x = torch.zeros(4, device="npu")
        take_waits()
        action(x)
        found[name] = take_waits() > 0
        torch.npu.synchronize()
    return found


@pytest.mark.parametrize("chip", ["310p", "a2"])
def test_the_same_copies_make_the_host_wait(with_card, torch_npu, chip):
    assert _which_wait(_simulated_waits) == with_card(chip).on_card(_which_wait, _real_waits)
