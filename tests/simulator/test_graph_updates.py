"""Checks that a graph's task takes new arguments as on an A2, and that a missed step shows."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ascend_overlay.simulator import counters
from ascend_overlay.simulator.chips import GRAPH_UPDATES, GRAPHS


class Layers:
    """A graph of two tasks that each multiply by a host number, with an addition after each."""

    def __init__(self, events=True):
        self.main, self.side = torch.npu.current_stream(), torch.npu.Stream()
        self.graph, self.tasks = torch.npu.NPUGraph(), []
        self.input = self.result = torch.ones(2, device="npu")
        with torch.npu.graph(self.graph):
            stream = torch.npu.current_stream()
            for _ in range(2):
                event, out = torch.npu.ExternalEvent(), torch.empty_like(self.input)
                if events:
                    event.wait(stream)
                    event.reset(stream)
                torch.npu.graph_task_group_begin(stream)
                torch.mul(self.result, 1, out=out)
                self.tasks.append((torch.npu.graph_task_group_end(stream), event, self.result, out))
                self.result = out + 1

    def update(self, layer, factor):
        handle, event, x, out = self.tasks[layer]
        with torch.npu.stream(self.side):
            if factor is not None:
                torch.npu.graph_task_update_begin(self.side, handle)
                assert torch.mul(x, factor, out=out) is out
                torch.npu.graph_task_update_end(self.side)
            event.record(self.side)

    def step(self, *factors, wait=True):
        if wait:
            self.side.wait_stream(self.main)
        self.graph.replay()
        for layer, factor in enumerate(factors):
            self.update(layer, factor)


@pytest.fixture
def layers(a2_chip):
    yield Layers()
    torch.npu.synchronize()


def test_a_task_keeps_its_arguments_until_its_next_update(layers):
    counters.reset()
    layers.step(2, 10)
    counts = counters.snapshot()
    assert (counts["launches"], counts["graph_updates"], counts["waits"]) == ({GRAPHS: 1}, 2, 0)
    assert counts["replayed"] == {"aten::mul": 2, "aten::add": 2}
    assert layers.result.tolist() == [31, 31]
    layers.step(3, None)
    layers.step(None, None)
    assert layers.result.tolist() == [41, 41]


def test_updates_may_come_before_the_replay(layers):
    layers.update(0, 2)
    layers.update(1, 10)
    layers.graph.replay()
    assert layers.result.tolist() == [31, 31]


@pytest.mark.parametrize(
    "action",
    [
        lambda layers: layers.result.cpu(),
        lambda layers: layers.result + 1,
        lambda layers: layers.graph.replay(),
        lambda layers: layers.side.wait_stream(layers.main),
        lambda layers: torch.npu.synchronize(),
    ],
)
def test_a_replay_stalls_at_an_event_that_is_not_recorded(layers, action):
    layers.step(2, 10)
    layers.step(2)
    with pytest.raises(RuntimeError, match="stalled at an ExternalEvent"):
        action(layers)


def test_another_thread_waits_for_a_stalled_stream(layers):
    layers.step(2)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(layers.result.tolist)
        time.sleep(0.02)
        assert not result.done()
        layers.update(1, 10)
        assert result.result() == [31, 31]


@pytest.mark.parametrize(("factor", "error"), [(3, "earlier replay"), (None, "earlier reset")])
def test_an_update_cannot_overtake_the_replay_before(layers, factor, error):
    layers.step(2, 10)
    with pytest.raises(RuntimeError, match=error):
        layers.update(0, factor)


def test_a_task_cannot_overtake_its_update(a2_chip):
    layers = Layers(events=False)
    layers.update(0, 2)
    with pytest.raises(RuntimeError, match="may run before its update"):
        layers.graph.replay()


def test_an_update_must_make_the_calls_of_its_group(layers):
    handle, _, x, out = layers.tasks[0]
    torch.npu.graph_task_update_begin(layers.side, handle)
    with pytest.raises(RuntimeError, match="must be the current one"):
        torch.mul(x, 1, out=out)
    with torch.npu.stream(layers.side), pytest.raises(RuntimeError, match="another operator"):
        torch.add(x, 1, out=out)
    with pytest.raises(RuntimeError, match="left out a launch"):
        torch.npu.graph_task_update_end(layers.side)


def test_updates_can_be_missing_or_wrong(layers, change_settings):
    change_settings(wrong_ops={GRAPH_UPDATES}, missing_ops={GRAPH_UPDATES})
    layers.step(2, 10)
    assert layers.result.tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="installed CANN cannot update"):
        Layers()


def test_the_310p_has_no_updates(torch_npu):
    with pytest.raises(RuntimeError, match="Ascend310P3 cannot update a graph"):
        Layers()
