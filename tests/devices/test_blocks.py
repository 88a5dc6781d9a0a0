"""Reading, writing, copying and zeroing whole blocks of a cache."""

import pytest
import torch

from ascend_overlay.kv_cache.allocation import LayerCache, copy_blocks
from ascend_overlay.simulator import counters
from tests.devices.shapes import block_kernel, shape_for

BLOCKS, BLOCK_SIZE = 6, 32


def filled(device):
    """A cache, and its rows as [block, slot, channel]. Slots go another way than blocks do."""
    shape = shape_for(device, block_size=BLOCK_SIZE)
    blocks = device.allocate_blocks(BLOCKS, shape.page)
    rows = torch.randn(BLOCKS, BLOCK_SIZE, shape.num_kv_heads * shape.head_size).to(shape.dtype)
    device.write_slots(blocks, all_slots(device), rows.flatten(0, 1).to(device.torch_device))
    counters.reset()
    return blocks, rows


def layer_cache(device, *tensors):
    cache = LayerCache(*tensors)
    cache.block_kernel = block_kernel(device)
    return cache


def all_slots(device):
    return torch.arange(BLOCKS * BLOCK_SIZE).to(device.torch_device)


def assert_holds(device, blocks, rows):
    assert torch.equal(device.read_slots(blocks, all_slots(device)).cpu(), rows.flatten(0, 1))


def assert_no_conversion():
    counts = counters.snapshot()
    assert (counts["format_conversions"], counts["launches"].get("npu_format_cast", 0)) == (0, 0)


@pytest.mark.parametrize(
    "carry",
    [lambda data: data, torch.Tensor.cpu, lambda data: data.mT.contiguous().mT],
    ids=["on the device", "on the host", "strided"],
)
def test_blocks_read_from_one_cache_can_be_written_to_another(device, carry):
    (source, source_rows), (target, rows) = filled(device), filled(device)
    data = block_kernel(device).read(source, [5, 0, 5])
    block_kernel(device).zero(source, [5])  # what was read is a copy
    block_kernel(device).write(target, [0, 5, 2], carry(data))
    assert_no_conversion()
    rows[[0, 5, 2]] = source_rows[[5, 0, 5]]
    assert_holds(device, target, rows)


def test_zeroing_leaves_the_other_blocks(device):
    blocks, rows = filled(device)
    block_kernel(device).zero(blocks, range(1, BLOCKS, 2))
    assert_no_conversion()
    rows[1::2] = 0
    assert_holds(device, blocks, rows)


def test_copies_read_every_block_before_writing_any(device):
    tensors, contents = zip(*(filled(device) for _ in range(4)), strict=True)
    caches = [layer_cache(device, *tensors[:2]), layer_cache(device, *tensors[2:])]
    copy_blocks(caches, [(0, 1), (1, 0), (1, 2), (2, 5)])
    assert_no_conversion()
    for blocks, rows in zip(tensors, contents, strict=True):
        assert_holds(device, blocks, rows[[1, 0, 1, 3, 4, 2]])


def test_no_ids_change_nothing(device):
    blocks, rows = filled(device)
    assert block_kernel(device).read(blocks, []).shape == (0, *blocks.shape[1:])
    block_kernel(device).copy(blocks, [], [])
    block_kernel(device).zero(blocks, [])
    copy_blocks([layer_cache(device, blocks, blocks)], [])
    assert_holds(device, blocks, rows)


def test_an_nz_cache_is_moved_without_waiting_for_the_card(npu):
    blocks, _ = filled(npu)
    block_kernel(npu).copy(blocks, [0, 1], [2, 3])
    counts = counters.snapshot()
    assert (counts["launches"], counts["synchronizations"]) == ({"copy_memory_": 4}, 0)


def test_a_bad_call_leaves_an_nz_cache_as_it_was(npu):
    blocks, rows = filled(npu)
    data = block_kernel(npu).read(blocks, [0, 1])
    for outside in (-1, BLOCKS):
        with pytest.raises(IndexError, match=f"block {outside} is out of range"):
            block_kernel(npu).write(blocks, [2, outside], data)
    for unfit in (data[:1], data.float(), data.mT):
        with pytest.raises(ValueError, match=r"expected torch.float16 \(2, 8, 32, 16\)"):
            block_kernel(npu).write(blocks, [2, 3], unfit)
    assert_holds(npu, blocks, rows)
