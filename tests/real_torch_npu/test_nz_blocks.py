"""What reaches the runtime when single blocks of an NZ cache are moved.

The stand-in's copies are real, so values can be checked, though its kernels do nothing.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from ascend_overlay.devices.selection import current_device
from ascend_overlay.kv_cache.allocation import LayerCache
from ascend_overlay.kv_cache.block_layout import BlockBytes, HeadShard
from ascend_overlay.kv_cache.copier import BlockCopier, Span
from tests.devices.shapes import block_kernel, shape_for
from tests.real_torch_npu.cann import take_notes

BLOCKS, BLOCK_SHAPE = 64, (8, 16, 16)
BLOCK_BYTES = 8 * 16 * 16 * 2
ONE_BLOCK = ("memcpy", BLOCK_BYTES)
NZ = 29

WAYS = {
    "read": lambda npu, blocks, data: block_kernel(npu).read(blocks, [63, 3]),
    "write": lambda npu, blocks, data: block_kernel(npu).write(blocks, [63, 3], data),
    "copy": lambda npu, blocks, data: block_kernel(npu).copy(blocks, [63, 3, 3], [3, 63, 0]),
    "zero": lambda npu, blocks, data: block_kernel(npu).zero(blocks, [63, 3]),
    "transfer": lambda npu, blocks, data: _transfer(npu, blocks, heads=2),
    "transfer_a_head": lambda npu, blocks, data: _transfer(npu, blocks, heads=1),
    "index": lambda npu, blocks, data: blocks[[63, 3]],
    "assign": lambda npu, blocks, data: blocks[3].copy_(data[0]),
    "fill": lambda npu, blocks, data: blocks[3].zero_(),
}


def values(count):
    generator = torch.Generator().manual_seed(count)
    return torch.randn(count, *BLOCK_SHAPE, generator=generator).half()


def _transfer(npu, blocks, heads):
    """Through the host, from a thread, as a connector does."""
    size = BLOCK_BYTES // 2
    tensor = BlockBytes("layer", 0, 0, "float16", "NZ tiles", 1, (HeadShard.of(2, size, 0, 1),))
    cache = LayerCache(blocks)
    cache.block_kernel = block_kernel(npu)
    mover = BlockCopier(npu, {"layer": cache})
    rows = mover.allocate_pinned(2 * (BLOCK_BYTES + 8)).view(2, -1)  # with gaps, as the pool's have
    assert rows.is_pinned()
    span = Span(tensor, [63, 3], 0, heads * size, rows[:, : heads * size])
    with ThreadPoolExecutor(1) as thread:
        thread.submit(mover.record_model_event().synchronize).result()
        thread.submit(mover.gather, [span]).result()
        thread.submit(mover.scatter, [span._replace(ids=[0, 1])]).result()


def _watch(way):
    """The runtime's notes, the result, and the cache's bytes afterwards."""
    import torch_npu

    npu = current_device()
    blocks, data = npu.allocate_blocks(BLOCKS, shape_for(npu).page), values(2).npu()
    # The stand-in's memory is the host's, so the cache can be reached past torch_npu.
    memory = (ctypes.c_char * blocks.nbytes).from_address(blocks.data_ptr())
    raw = torch.frombuffer(memory, dtype=blocks.dtype).view(blocks.shape).copy_(values(BLOCKS))
    take_notes()
    result = WAYS[way](npu, blocks, data)
    notes = take_notes()
    assert torch_npu.get_npu_format(blocks) == NZ
    assert torch_npu.get_storage_size(blocks) == blocks.numel()  # no padding
    return notes, result.cpu().numpy() if way == "read" else None, raw.numpy().copy()


@pytest.fixture
def watch(with_card):
    def run(way):
        notes, result, cache = with_card("310p").on_card(_watch, way)
        return notes, result, torch.from_numpy(cache)

    return run


def test_reading_moves_the_bytes_of_those_blocks(watch):
    notes, result, cache = watch("read")
    assert notes == [ONE_BLOCK] * 2
    assert torch.equal(torch.from_numpy(result), values(BLOCKS)[[63, 3]])
    assert torch.equal(cache, values(BLOCKS))


def test_writing_moves_the_bytes_of_those_blocks(watch):
    notes, _, cache = watch("write")
    assert notes == [ONE_BLOCK] * 2
    assert torch.equal(cache, values(BLOCKS).index_copy(0, torch.tensor([63, 3]), values(2)))


def test_copying_reads_each_block_and_then_writes_it(watch):
    notes, _, cache = watch("copy")
    assert notes == [ONE_BLOCK] * 6
    assert torch.equal(cache, values(BLOCKS)[[3, 1, 2, 63, *range(4, 63), 3]])


def test_zeroing_fills_one_block_and_copies_it(watch):
    notes, _, cache = watch("zero")
    assert notes == [("aclnnInplaceZero", 0), ONE_BLOCK, ONE_BLOCK]
    assert (cache != values(BLOCKS)).flatten(1).any(1).nonzero().flatten().tolist() == [3, 63]


@pytest.mark.parametrize("way", ["index", "assign", "fill"])
def test_plain_indexing_converts_the_whole_cache(watch, way):
    notes, _, _ = watch(way)
    assert ("Identity", BLOCKS * BLOCK_BYTES) in notes


def test_a_transfer_takes_whole_blocks_through_the_host(watch):
    notes, _, cache = watch("transfer")
    assert {name for name, _ in notes} == {"memcpy"}
    assert torch.equal(cache, values(BLOCKS)[[63, 3, *range(2, BLOCKS)]])


def test_a_transfer_of_some_heads_converts_no_whole_cache(watch):
    notes, _, cache = watch("transfer_a_head")
    assert max(size for _, size in notes) <= 2 * BLOCK_BYTES
    assert torch.equal(cache[2:], values(BLOCKS)[2:])
