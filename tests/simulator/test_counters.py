import gc
import json

import pytest
import torch

from ascend_overlay.simulator import counters
from tests.simulator.cases import halves, nz


@pytest.fixture
def in_use(torch_npu):
    """Give the bytes that earlier tests hold, and turn the garbage collector off."""
    gc.collect()
    gc.disable()
    counters.reset()
    yield torch.npu.memory_allocated()
    gc.enable()


def counts(*names):
    snapshot = counters.snapshot()
    return [snapshot[name] for name in names]


def test_views_and_allocations_are_not_launches(torch_npu):
    x = torch.empty(4, 4, device="npu")
    torch.mm(x.t(), x.view(16)[:8].reshape(4, 2)).clone()
    snapshot = counters.snapshot()
    assert snapshot["launches"] == {"aten::mm": 1, "aten::copy_": 1}
    assert json.loads(json.dumps(snapshot)) == snapshot


def test_a_strided_input_costs_a_launch(torch_npu):
    x = halves(4, 64).npu()
    torch_npu.npu_swiglu(x[:, :32])
    assert counts("launches") == [{"npu_swiglu": 1, "aten::copy_": 1}]


def test_copies_are_counted_in_device_bytes(torch_npu):
    x = halves(8).npu().copy_(torch.ones(8))
    x[:3].cpu()
    assert counts("copies_to_device", "bytes_to_device") == [2, 32]
    assert counts("copies_to_host", "bytes_to_host", "launches") == [1, 6, {}]


@pytest.mark.parametrize(
    ("action", "waits"),
    [
        (lambda x: torch.npu.synchronize(), 1),
        (lambda x: torch.accelerator.synchronize(), 1),
        (lambda x: x.cpu(), 1),
        (lambda x: x.tolist(), 1),
        (lambda x: x[0].item(), 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[[0, 1]] + 1, 0),
        (lambda x: (x + 1)[[0, 1]], 1),  # a copy to the card waits for what is queued
        (lambda x: x.to("cpu", non_blocking=True), 0),
        (lambda x: halves(4).pin_memory().copy_(x, non_blocking=True), 0),
        (lambda x: halves(4).copy_(x, non_blocking=True), 1),  # pageable memory
    ],
)
def test_synchronizations(torch_npu, action, waits):
    action(halves(4).npu())
    assert counts("synchronizations") == [waits]


def test_memory_is_released_with_the_last_view(torch_npu, in_use):
    x = torch.ones(16, 32, dtype=torch.float16, device="npu")
    row = torch_npu.npu_swiglu(torch.mm(x.add_(1), nz(x).t()).repeat(1, 2))[0]
    del x
    assert counts("memory_allocated") == [in_use + 512]
    del row
    assert counts("memory_allocated") == [in_use]


def test_reset_keeps_only_the_memory_in_use(in_use):
    kept = halves(50).npu()
    torch.zeros(100, device="npu")
    assert counts("peak_memory", "largest_allocation") == [in_use + 500, 400]
    counters.reset()
    remaining = {name: count for name, count in counters.snapshot().items() if count}
    assert remaining == dict.fromkeys(["memory_allocated", "peak_memory"], in_use + kept.nbytes)


@pytest.mark.parametrize("module", ["npu", "accelerator"])
def test_torch_reports_the_same_memory(in_use, module):
    api = getattr(torch, module)
    torch.empty(1000, device="npu")
    api.reset_peak_memory_stats()
    kept = halves(50).npu()
    torch.empty(100, device="npu")
    api.empty_cache()
    now = in_use + kept.nbytes
    assert api.memory_allocated() == api.memory_reserved() == now
    assert api.max_memory_allocated() == api.max_memory_reserved() == now + 400
    assert api.memory_stats()["allocated_bytes.all.peak"] == now + 400
    assert torch.npu.mem_get_info() == torch.accelerator.get_memory_info() == (2**32 - now, 2**32)
    assert counts("peak_memory") == [in_use + 4000]


@pytest.mark.parametrize(
    "allocate",
    [lambda x: x + 1, lambda x: x.cpu().npu(), lambda x: x.new_empty(2**50), lambda x: nz(x[:2])],
)
def test_a_full_card_refuses_more(in_use, change_settings, allocate):
    change_settings(memory_bytes=in_use + 1000)
    x = halves(20, 16).npu()
    with pytest.raises(torch.OutOfMemoryError, match="NPU out of memory"):
        allocate(x)
    assert counts("memory_allocated") == [in_use + 640]
