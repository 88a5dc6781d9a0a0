"""Gathering and scattering blocks, on each device's own cache tensors."""

import pytest
import torch

from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
from ascend_overlay.devices.shapes import Page
from ascend_overlay.kv_cache.allocation import allocate_layer
from ascend_overlay.kv_cache.block_layout import BlockBytes, HeadShard
from ascend_overlay.kv_cache.copier import BlockCopier, Span
from ascend_overlay.simulator import counters
from tests.devices.shapes import block_kernel

PAGE = Page(16, 4, 32, torch.float16)
BLOCKS = 9


def _filled(device, kernel=None):
    """A cache, its description, and its values as [block, token, head, value]."""
    cache = allocate_layer(device, (PAGE,), BLOCKS, kernel or block_kernel(device))
    values = torch.randn(BLOCKS, *PAGE[:3]).half()
    slots = torch.arange(BLOCKS * PAGE.block_size).to(device.torch_device)
    device.write_slots(cache[0], slots, values.flatten(2).flatten(0, 1).to(device.torch_device))
    device.synchronize()
    rows = 1 if device.tiles_blocks else PAGE.block_size
    heads = HeadShard.of(4, PAGE.block_size // rows * PAGE.head_size * 2, 0, 1)
    tensor = BlockBytes("layer", 0, 0, "float16", "", rows, (heads,))
    return (
        BlockCopier(device, {"layer": cache}),
        tensor,
        values,
        lambda: device.read_slots(cache[0], slots),
    )


def _span(tensor, ids, first_head, heads, buffer=None):
    size = tensor.segments[0].nbytes
    if buffer is None:
        buffer = torch.zeros(len(ids), tensor.rows * heads * size, dtype=torch.uint8)
    return Span(tensor, ids, first_head * size, heads * size, buffer)


@pytest.mark.parametrize(("source", "target", "heads"), [(0, 0, 4), (1, 2, 2), (3, 0, 1)])
def test_only_the_chosen_heads_of_the_chosen_blocks_move(device, source, target, heads):
    (sender, tensor, sent, _), (receiver, _, expected, read) = _filled(device), _filled(device)
    counters.reset()
    sender.gather([span := _span(tensor, [7, 2, 3], source, heads)])
    receiver.scatter([_span(tensor, [1, 8, 4], target, heads, span.buffer)])
    assert counters.snapshot()["format_conversions"] == 0
    expected[[1, 8, 4], :, target : target + heads] = sent[[7, 2, 3], :, source : source + heads]
    assert torch.equal(read().cpu().view_as(expected), expected)


@pytest.fixture(params=["npu", "a2"])
def card(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("gap", [0, 64], ids=["one piece", "rows of pool objects"])
@pytest.mark.parametrize("heads", [4, 2])
def test_a_pinned_buffer_takes_one_wait_and_the_model_runs_on(card, gap, heads):
    mover, tensor, expected, read = _filled(card)
    size = tensor.nbytes * heads // 4
    buffer = mover.allocate_pinned(3 * (size + gap)).view(3, -1)[:, :size]
    torch.ones(8, device="npu").mul_(2)  # the model's, and unfinished
    counters.reset()
    mover.gather([_span(tensor, [7, 2, 3], 0, heads, buffer)])
    mover.scatter([_span(tensor, [1, 8, 4], 0, heads, buffer)])
    counts = counters.snapshot()
    assert (counts["synchronizations"], counts["drains"]) == (2, 0)
    expected[[1, 8, 4], :, :heads] = expected[[7, 2, 3], :, :heads]
    assert torch.equal(read().cpu().view_as(expected), expected)


def test_without_its_wait_nothing_would_have_arrived(npu, torch_npu, monkeypatch):
    mover, tensor, values, _ = _filled(npu)
    monkeypatch.setattr(torch_npu.npu.Event, "synchronize", lambda event: None)
    buffer = mover.allocate_pinned(tensor.nbytes)[None]
    mover.gather([_span(tensor, [5], 0, 4, buffer)])
    assert buffer.view(torch.float16).isnan().all()
    npu.synchronize()
    assert torch.equal(buffer.view(torch.float16)[0].sort()[0], values[5].flatten().sort()[0])


def test_a_tiled_cache_that_plain_torch_indexes_is_copied_in_order_with_the_model(npu):
    mover, tensor, _, _ = _filled(npu, NATIVE_BLOCKS)
    buffer = mover.allocate_pinned(tensor.nbytes)[None]
    torch.ones(8, device="npu").mul_(2)
    counters.reset()
    mover.scatter([_span(tensor, [5], 0, 4, buffer)])
    assert counters.snapshot()["drains"] == 1
