"""Checks that a missing wait shows, and that work which is in order passes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ascend_overlay.simulator import counters
from ascend_overlay.simulator.regions import Region
from tests.simulator.cases import halves, nz


@pytest.fixture
def side(torch_npu):
    """A second stream, on a card with nothing queued."""
    torch.npu.synchronize()
    counters.reset()
    yield torch.npu.Stream()
    torch.npu.synchronize()


def counts(*names):
    snapshot = counters.snapshot()
    return [snapshot[name] for name in names]


def ones(*size):
    return torch.ones(*size, device="npu")


def settled(tensor):
    torch.npu.synchronize()
    return tensor


RACES = {
    "reads memory that aten::add_ may still be writing": (lambda x: x.add_(1), torch.sum),
    "writes memory that aten::sum may still be reading": (torch.sum, torch.zero_),
    "writes memory that aten::add_ may still be writing": (lambda x: x.add_(1), torch.zero_),
}
ORDERS = {
    "wait_stream": lambda main, side: side.wait_stream(main),
    "wait_event": lambda main, side: side.wait_event(main.record_event()),
    "Event.synchronize": lambda main, side: main.record_event().synchronize(),
    "Stream.synchronize": lambda main, side: main.synchronize(),
    "a blocking copy": lambda main, side: ones(1).cpu(),
}


@pytest.mark.parametrize("race", RACES)
def test_a_race_between_streams_is_refused(side, race):
    first, second = RACES[race]
    x = settled(ones(8))
    early = torch.npu.current_stream().record_event()
    first(x)
    side.wait_event(early)
    with torch.npu.stream(side), pytest.raises(RuntimeError, match=race):
        second(x)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("race", RACES)
def test_streams_that_are_in_order_pass(side, race, order):
    first, second = RACES[race]
    x = settled(ones(8))
    first(x)
    ORDERS[order](torch.npu.current_stream(), side)
    with torch.npu.stream(side):
        assert second(x).sum().item() in (0, 16)


def test_order_passes_through_a_third_stream(side):
    x, third = ones(8), torch.npu.Stream()
    third.wait_stream(torch.npu.current_stream())
    side.wait_stream(third)
    with torch.npu.stream(side):
        assert x.sum().item() == 8


def test_each_thread_starts_on_the_default_stream(side):
    with torch.npu.stream(side), ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.npu.current_stream).result() == torch.npu.default_stream()
        assert torch.npu.current_stream() == side != torch.npu.default_stream()


def _window(torch_npu, cache, block):
    window, data = torch.empty_like(cache[0]), torch.empty_like(cache[0])
    torch_npu.npu_change_data_ptr(window, cache, block * window.numel())
    torch_npu.copy_memory_(data, window, non_blocking=True)


@pytest.mark.parametrize(
    "read_block",
    [
        _window,
        lambda _, cache, block: cache[block].clone(),
        lambda _, cache, block: cache[[block]],
        lambda _, cache, block: cache.index_select(0, torch.tensor([block]).npu()),
    ],
)
def test_only_the_blocks_that_a_kernel_writes_are_taken(torch_npu, side, read_block):
    keys, values = nz(halves(4, 2, 16, 16)), nz(halves(4, 2, 16, 16))
    token, slots = halves(1, 1, 32).npu(), torch.tensor([2 * 16 + 5], dtype=torch.int32).npu()
    torch.npu.synchronize()
    torch_npu._npu_reshape_and_cache(token, token, keys, values, slots)
    with torch.npu.stream(side):
        for block in (0, 1, 3):
            read_block(torch_npu, keys, block)
        with pytest.raises(RuntimeError, match="_npu_reshape_and_cache may still be writing"):
            read_block(torch_npu, keys, 2)


_PARTS = st.tuples(
    st.permutations(range(3)),
    st.lists(st.slices(4).map(lambda s: slice(s.start, s.stop, abs(s.step or 1))), max_size=3),
    st.none() | st.lists(st.integers(-1, 0), max_size=2),
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(_PARTS, _PARTS)
def test_regions_overlap_just_where_they_share_a_value(first, second):
    numbers = torch.arange(64).view(4, 4, 4)

    def part(order, slices, rows):
        view = numbers.permute(order)[tuple(slices)]
        if rows is None or not view.shape[1]:
            return Region(view), view
        index = torch.tensor(rows, dtype=torch.int64)
        return Region(view, [None, index]), view[:, index]

    (one, values), (other, other_values) = part(*first), part(*second)
    assert one.numel == values.numel()
    assert one.overlaps(other) == np.isin(values, other_values).any()


def test_new_memory_may_still_be_in_use_on_its_own_stream(side):
    ones(8)
    fresh = torch.empty(8, device="npu")
    with torch.npu.stream(side), pytest.raises(RuntimeError, match="allocated on another stream"):
        fresh.zero_()


@pytest.mark.parametrize("cure", [None, "record_stream", "wait_stream"])
def test_a_tensor_that_another_stream_uses_cannot_just_be_freed(side, cure):
    x = settled(ones(8))
    with torch.npu.stream(side):
        x.sum()
    if cure == "record_stream":
        x.record_stream(side)
    del x
    if cure == "wait_stream":
        torch.npu.current_stream().wait_stream(side)
    if cure:
        assert ones(8).sum().item() == 8
    else:
        with pytest.raises(RuntimeError, match="freed while aten::sum may still be using it"):
            ones(8)


def test_pinned_memory(side):
    plain = torch.arange(4.0)
    pinned = plain.pin_memory()
    assert pinned.is_pinned()
    assert pinned[1:].is_pinned()
    assert pinned.pin_memory() is pinned
    assert not any(x.is_pinned() for x in (plain, pinned.clone(), ones(1), ones(1).cpu()))
    assert ones(1).to("cpu", non_blocking=True).is_pinned()
    assert torch.zeros(2, pin_memory=True).is_pinned()
    assert torch.empty(2, pin_memory=True).isnan().all()
    with torch.device("npu"):
        assert torch.empty(2).device.type == "npu"
        with pytest.raises(RuntimeError, match="Only dense CPU tensors"):
            torch.empty(2, pin_memory=True)


@pytest.mark.parametrize(
    ("source", "non_blocking", "waits"),
    [
        (lambda: torch.ones(4).pin_memory(), True, 0),
        (lambda: torch.ones(4).pin_memory(), False, 1),
        (lambda: torch.ones(4), True, 1),
        (lambda: torch.ones(8).pin_memory()[::2], True, 1),
        (lambda: torch.ones(4).half().pin_memory(), True, 0),
    ],
)
def test_only_a_direct_copy_from_pinned_memory_does_not_wait(side, source, non_blocking, waits):
    x = torch.zeros(4, device="npu").copy_(source(), non_blocking=non_blocking)
    assert counts("synchronizations", "waits", "drains") == [waits] * 3
    assert x.tolist() == [1] * 4  # though the source has been freed


def test_a_pinned_buffer_cannot_be_overwritten_before_the_wait(side):
    buffer = torch.zeros(2, 4, pin_memory=True)
    buffer[0].to("npu", non_blocking=True)
    buffer.numpy()[1] = 1
    torch.npu.current_stream().record_event().synchronize()
    buffer.numpy()[0] = 2
    buffer[0].to("npu", non_blocking=True)
    buffer.numpy()[0, 3] = 3
    with pytest.raises(RuntimeError, match="pinned buffer was overwritten"):
        torch.npu.synchronize()


def test_a_download_lands_only_when_the_host_waits_for_it(side):
    x, main = ones(2), torch.npu.current_stream()
    before = main.record_event()
    host = torch.zeros(2, pin_memory=True).copy_(x, non_blocking=True)
    after = main.record_event()
    x.add_(1)
    before.synchronize()
    side.synchronize()
    assert not after.query()
    assert host.isnan().all()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(after.synchronize).result()
    assert after.query()
    assert host.tolist() == [1, 1]


def test_polling_ends_and_is_no_wait(side):
    host = ones(2).to("cpu", non_blocking=True)
    done = torch.npu.current_stream().record_event()
    assert [done.query(), done.query(), host.tolist()] == [False, True, [1, 1]]
    assert counts("synchronizations") == [0]


def test_two_streams_cannot_share_a_host_buffer_in_no_order(side):
    host = ones(2).to("cpu", non_blocking=True)
    with torch.npu.stream(side), pytest.raises(RuntimeError, match="still be using this host"):
        host.to("npu", non_blocking=True)


def test_a_wait_behind_the_next_step_does_not_drain_the_card(side):
    x, main = ones(2), torch.npu.current_stream()
    first = main.record_event()
    x.add_(1).add_(1)
    second = main.record_event()
    first.synchronize()
    first.synchronize()
    assert counts("synchronizations", "waits", "drains", "fewest_queued") == [2, 1, 0, 2]
    counters.reset()
    x.copy_(torch.ones(2).pin_memory(), non_blocking=True)  # a copy keeps no core busy
    second.synchronize()
    assert counts("waits", "drains", "fewest_queued") == [1, 1, 0]
