"""Over random layouts: memory is as planned, and a change to one block reaches no other."""

import random
from collections import Counter

import pytest
import torch

from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
from ascend_overlay.devices.shapes import Page
from ascend_overlay.kv_cache.allocation import (
    StateCache,
    allocate_layer,
    copy_blocks,
    zero_blocks,
)
from ascend_overlay.kv_cache.layout import (
    State,
    block_bytes,
    count_state_groups,
    group_shared_tensors,
)
from ascend_overlay.simulator import counters
from tests.devices.shapes import block_kernel

BLOCKS = 12
SEEDS = range(12)


def _layout(choose, device):
    if choose([False, False, True]):
        dtypes = (*device.dtypes, torch.float32)
        return tuple(State((choose([1, 3]), choose([5, 16])), choose(dtypes)) for _ in "cs")
    size, heads = choose([16, 32, 64]), choose([1, 2])
    return tuple(
        Page(size, heads, choose([16, 48]), choose(device.dtypes)) for _ in range(choose([1, 2, 3]))
    )


def _groups(seed, device):
    """Few kinds of layer, so that groups have some in common."""
    choose = random.Random(seed).choice
    kinds = [_layout(choose, device) for _ in range(3)]
    return [
        {f"{group}.{layer}": choose(kinds) for layer in range(choose([1, 2, 4]))}
        for group in range(choose([2, 3, 4]))
    ]


def _allocate(device, tensor_groups, num_blocks):
    caches = {}
    for layout, names in tensor_groups:
        kernel = block_kernel(device) if isinstance(layout[0], Page) else NATIVE_BLOCKS
        caches |= dict.fromkeys(names, allocate_layer(device, layout, num_blocks, kernel))
    return caches


class Filled:
    """A cache whose block ids are dealt out to its groups, beside what each layer should hold."""

    def __init__(self, seed, device):
        self.device, self.groups, self.random = device, _groups(seed, device), random.Random(seed)
        self.caches = _allocate(device, group_shared_tensors(self.groups), BLOCKS)
        ids = self.random.sample(range(BLOCKS), BLOCKS)
        self.owned = [ids[number :: len(self.groups)] for number in range(len(self.groups))]
        self.expected = {}
        for group, owned in zip(self.groups, self.owned, strict=True):
            for name in group:
                for block in owned:
                    self.write(name, block)
        counters.reset()

    def write(self, name, block):
        """Through the slots where there are any, as attention does."""
        cache = self.caches[name]
        for part, tensor in enumerate(cache):
            value = self.expected[name, part, block] = self.random.randrange(1, 250)
            if isinstance(cache, StateCache):
                tensor[block] = value
                continue
            page = next(group[name] for group in self.groups if name in group)[part]
            slots = torch.arange(page.block_size) + block * page.block_size
            rows = torch.full((len(slots), page.num_kv_heads * page.head_size), value)
            place = self.device.torch_device
            self.device.write_slots(tensor, slots.to(place), rows.to(page.dtype).to(place))

    def assert_as_expected(self):
        found = {
            (name, part, block): self.caches[name][part].cpu()[block].unique().tolist()
            for name, part, block in self.expected
        }
        assert found == {place: [value] for place, value in self.expected.items()}


@pytest.mark.parametrize("seed", SEEDS)
def test_memory_taken_is_memory_planned(npu, seed):
    groups, before = _groups(seed, npu), counters.snapshot()["memory_allocated"]
    shelves = group_shared_tensors(groups)
    caches = _allocate(npu, shelves, BLOCKS)
    taken = counters.snapshot()["memory_allocated"] - before
    assert taken == BLOCKS * sum(block_bytes(shelf.layout) for shelf in shelves)
    assert caches.keys() == {name for group in groups for name in group}
    # And no less would do: of each layout, as many as the group that has most of it.
    most = Counter()
    for group in groups:
        most |= Counter(group.values())
    assert Counter(shelf.layout for shelf in shelves) == most


@pytest.mark.parametrize("seed", SEEDS)
def test_writing_a_block_touches_no_other(device, seed):
    cache = Filled(seed, device)
    cache.assert_as_expected()
    name, _, block = cache.random.choice(list(cache.expected))
    cache.write(name, block)
    cache.assert_as_expected()


@pytest.mark.parametrize("seed", SEEDS)
def test_copying_blocks_touches_no_other(device, seed):
    cache = Filled(seed, device)
    # A chain within each group, which a copy made twice or in turn would get wrong.
    copies = [pair for ids in cache.owned for pair in ((ids[0], ids[1]), (ids[1], ids[2]))]
    copy_blocks(cache.caches.values(), copies)
    assert counters.snapshot()["format_conversions"] == 0
    source = {destination: source for source, destination in copies}
    cache.expected = {
        (name, part, block): cache.expected[name, part, source.get(block, block)]
        for name, part, block in cache.expected
    }
    cache.assert_as_expected()


@pytest.mark.parametrize("seed", SEEDS)
def test_zeroing_blocks_touches_no_other(device, seed):
    cache = Filled(seed, device)
    ids = cache.random.choices(range(BLOCKS), k=4)
    zero_blocks(cache.caches.values(), ids)
    assert counters.snapshot()["format_conversions"] == 0
    cache.expected |= {place: 0 for place in cache.expected if place[2] in ids}
    cache.assert_as_expected()


def test_recurrent_layers_are_divided_so_that_least_lies_idle():
    # Qwen3-Next 80B in bfloat16, with 32 blocks of 128 tokens.
    states, pages = 36 * (32 * 128 * 128 + 3 * 8192) * 2, 12 * 128 * 2 * 2 * 256 * 2
    assert count_state_groups(36, states, pages, blocks=32) == 18
    assert count_state_groups(36, states, pages, blocks=1) == 4
    assert count_state_groups(36, states, 0, blocks=32) == 36
