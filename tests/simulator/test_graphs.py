"""Checks that graph capture and replay follow a card's rules."""

import dataclasses
import gc
import weakref

import pytest
import torch

from ascend_overlay.simulator import counters, timeline
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.chips import GRAPHS
from tests.simulator.cases import halves


def capture(function, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        result = function()
    return graph, result


def test_a_replay_is_one_launch_on_what_the_inputs_now_hold(torch_npu):
    x, weight = halves(4, 32).npu(), halves(32, 64).npu()

    def function():
        scratch = torch.empty(4, 64, dtype=x.dtype, device="npu")
        scratch.copy_(x @ weight).mul_(0.1)
        return torch_npu.npu_swiglu(scratch)[:, ::2].float()

    graph, result = capture(function)
    assert result.cpu().isnan().all()  # a capture computes nothing
    for _ in range(2):
        x.copy_(halves(4, 32))
        counters.reset()
        graph.replay()
        counts = counters.snapshot()
        assert torch.equal(result.cpu(), function().cpu())
    assert counts["launches"] == {GRAPHS: 1}
    assert counts["replayed"] == {"aten::mm": 1, "aten::copy_": 2, "aten::mul_": 1, "npu_swiglu": 1}


def test_addresses_and_host_arguments_are_frozen(torch_npu):
    first, scale = torch.ones(3, device="npu"), torch.tensor(2.0)
    given = first[:]
    graph, result = capture(lambda: given * scale)
    given.set_(torch.zeros(3, device="npu"))
    scale.fill_(7)
    first.fill_(5)
    graph.replay()
    assert result.tolist() == [10, 10, 10]


def test_an_input_that_was_freed_is_refused(torch_npu):
    inputs = [torch.ones(3, device="npu")]
    graph, _ = capture(lambda: inputs[0] + 1)
    inputs.clear()
    with pytest.raises(RuntimeError, match="has been freed since its capture"):
        graph.replay()


@pytest.mark.parametrize(
    "action",
    [
        lambda x: torch.npu.synchronize(),
        lambda x: torch.npu.Event().synchronize(),
        lambda x: x.cpu(),
        lambda x: x.to("cpu", non_blocking=True),
        lambda x: x[0].item(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x[[0, 1]],
        lambda x: torch.ones(3).npu(),
    ],
)
def test_a_capture_can_neither_wait_nor_cross_to_the_host(torch_npu, action):
    x = torch.ones(3, device="npu")
    with pytest.raises(RuntimeError, match="during a capture"):
        capture(lambda: action(x))
    action(x)
    torch.npu.synchronize()


def test_a_pool_holds_the_temporaries_of_its_largest_graph(torch_npu):
    x, pool = torch.ones(1000, device="npu"), torch.npu.graph_pool_handle()
    gc.collect()
    before = torch.npu.memory_allocated()
    graphs = [capture(lambda n=n: (x[:n] + 1).sum(), pool=pool) for n in (1000, 500)]
    graphs[1][0].replay()
    assert torch.npu.memory_allocated() == before + 4000 + 2 * 4
    del graphs, pool
    assert torch.npu.memory_allocated() == before


def test_graphs_can_be_missing_or_wrong(torch_npu, change_settings, monkeypatch):
    monkeypatch.setattr(timeline.THREAD, "queue", timeline.DEFAULT)
    x = torch.ones(3, device="npu")
    graph, result = capture(lambda: x + 1)
    change_settings(wrong_ops={GRAPHS}, missing_ops={GRAPHS})
    graph.replay()
    assert result.cpu().isnan().all()
    with pytest.raises(RuntimeError, match="cannot capture"):
        capture(lambda: x + 1)
    assert torch.npu.current_stream() != torch.npu.default_stream()


def test_a_card_has_streams_for_only_so_many_graphs(torch_npu, monkeypatch):
    monkeypatch.setattr("ascend_overlay.simulator.graphs._LIVE", weakref.WeakKeyDictionary())
    monkeypatch.setattr(CARD, "chip", dataclasses.replace(CARD.chip, max_streams=5))
    x = torch.ones(2, device="npu")
    held = [capture(x.neg) for _ in range(5)]
    with pytest.raises(RuntimeError, match="stream resources are insufficient"):
        capture(x.neg)
    held.pop()
    capture(x.neg)


def test_the_310p_holds_two_graphs_with_collectives(torch_npu):
    def with_a_collective():
        counters.TALLY.collectives["all_reduce"] += 1

    held = [capture(with_a_collective) for _ in range(2)]
    with pytest.raises(RuntimeError, match=f"events for {len(held)} graphs with collectives"):
        capture(with_a_collective)
