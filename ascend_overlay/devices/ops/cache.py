"""Defines the operators that move a KV cache's blocks, and write tokens to it."""

from functools import partial

import torch

from ascend_overlay.devices.kernels import BlockKernel, WriteCache
from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
from ascend_overlay.devices.op import Op, Outcome, Resolver
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.devices.shapes import Page


def _trial_blocks(samples: Samples, page: Page, kernel: BlockKernel) -> Outcome:
    """Read every slot back by indexing, so that a stray write shows."""
    slots = torch.arange(5 * page.block_size)
    rows = samples.random(len(slots), page.num_kv_heads, page.head_size)
    blocks = samples.cached(5, page.block_size, slots, rows)
    kernel.copy(blocks, [4, 1], [1, 2])
    kernel.zero(blocks, [3])
    expected = rows.view(5, page.block_size, -1)[[0, 4, 1, 3, 4]].index_fill(0, torch.tensor(3), 0)
    return [(samples.device.read_slots(blocks, samples.move(slots)), expected.flatten(0, 1))]


def _native_write(resolver: Resolver, page: Page) -> WriteCache:
    return partial(resolver.device.write_cache_natively, resolver.resolve(BLOCKS, page))


def _trial_write(samples: Samples, page: Page, kernel: WriteCache) -> Outcome:
    """Read every slot back, so that a write to the wrong one shows twice."""
    every_slot = torch.arange(3 * page.block_size)
    before = samples.random(2, len(every_slot), page.num_kv_heads, page.head_size)
    cache = [samples.cached(3, page.block_size, every_slot, rows) for rows in before]
    slots = samples.permutation(len(every_slot))[::2]
    key, value = samples.random(2, len(slots), page.num_kv_heads, page.head_size)
    kernel(samples.put(key), samples.put(value), cache, samples.move(slots.int()))
    found = (samples.device.read_slots(blocks, samples.move(every_slot)) for blocks in cache)
    return [
        (rows, old.index_copy(0, slots, new).flatten(1))
        for rows, old, new in zip(found, before, (key, value), strict=True)
    ]


BLOCKS = Op[Page, BlockKernel](
    role="blocks",
    native=lambda resolver, page: NATIVE_BLOCKS,
    trial=_trial_blocks,
    selftest_shape=lambda model: model.attention.page,
    native_allows_graphs=True,
)
WRITE_CACHE = Op[Page, WriteCache](
    role="write_cache",
    native=_native_write,
    trial=_trial_write,
    selftest_shape=lambda model: model.paged.page if model.paged else None,
)
