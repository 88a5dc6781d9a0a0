"""Reads and writes the paged KV cache.

On the 310P, K and V are each [blocks, kv_heads * head_size / 16, block_size, 16]. Channel c of a
slot, where c = head * head_size + d, is at [slot // block_size, c // 16, slot % block_size,
c % 16]. On the A2 they are [blocks, block_size, kv_heads, head_size].
"""

import torch

from ascend_overlay.math_utils import cdiv
from ascend_overlay.simulator import traffic
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments, limits
from ascend_overlay.simulator.refusals import Refusal, require


class Cache:
    """Checks a pair of K and V caches, and accesses them in either chip's layout."""

    def __init__(
        self,
        key_cache: torch.Tensor,
        value_cache: torch.Tensor,
        kv_heads: int,
        head_size: int,
        dtype: torch.dtype,
    ) -> None:
        limits.check_head_size(head_size)
        shape: arguments.Shape
        if CARD.chip.tiled_cache:
            shape = ["blocks", kv_heads * head_size // 16, "block size", 16]
            self.keys = arguments.read_nz("key_cache", key_cache, shape)
            self.values = arguments.read_nz("value_cache", value_cache, key_cache.shape)
        else:
            shape = ["blocks", "block size", kv_heads, head_size]
            keys = arguments.output("key_cache", key_cache, shape, dtype)
            values = arguments.output("value_cache", value_cache, key_cache.shape, dtype)
            # Seen in the tiled order, with tiles a head wide.
            self.keys, self.values = keys.transpose(1, 2), values.transpose(1, 2)
        self.blocks, _, self.block_size, _ = self.keys.shape
        self.kv_heads = kv_heads
        self.head_size = head_size
        limits.check_block(self.block_size, head_size)

    def write(self, slots: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        """Store each token's key and value in its slot. A negative slot is skipped."""
        last = max(slots.tolist(), default=-1)
        capacity = self.blocks * self.block_size
        require(last < capacity, f"slot {last} is out of range for a cache of {capacity} slots")
        kept = slots >= 0
        slots = slots[kept].long()
        blocks, offsets = slots // self.block_size, slots % self.block_size
        for cache, tokens in ((self.keys, key), (self.values, value)):
            cache[blocks, :, offsets] = tokens[kept].reshape(len(slots), *cache.shape[1::2])
            traffic.writes(cache, blocks, None, offsets)
        traffic.computes(0)

    def context(self, table_row: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return one request's keys and values, each float32 [kv_heads, length, head_size]."""
        blocks = blocks_in_use(table_row, length, self.blocks, self.block_size)
        return self._gather(self.keys, blocks, length), self._gather(self.values, blocks, length)

    def _gather(self, cache: torch.Tensor, blocks: torch.Tensor, length: int) -> torch.Tensor:
        traffic.reads(cache, blocks)
        tiles = cache.index_select(0, blocks).unflatten(1, (self.kv_heads, -1))
        by_head = tiles.permute(1, 0, 3, 2, 4).reshape(self.kv_heads, -1, self.head_size)
        return by_head[:, :length].float()


def blocks_in_use(table_row: torch.Tensor, length: int, total: int, size: int) -> torch.Tensor:
    """Check and return the block ids that hold a request's first `length` tokens.

    The cache has `total` blocks of `size` tokens.
    """
    room = len(table_row) * size
    if not 0 < length <= room:
        raise Refusal(f"`context_lens` holds {length}; `block_table` has room for 1 to {room}")
    blocks = table_row[: cdiv(length, size)]
    for block in blocks.tolist():
        if not 0 <= block < total:
            raise Refusal(f"block {block} is out of range for a cache of {total} blocks")
    return blocks


@kernel("310p", "a2", misreads="value")
def _npu_reshape_and_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_indices: torch.Tensor,
) -> None:
    """Store each token in its slot. A negative slot is skipped."""
    _store(key, value, key_cache, value_cache, "slot_indices", slot_indices)


@kernel("a2", misreads="value")
def npu_scatter_pa_kv_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    *,
    cache_mode: str = "PA_NZ",
) -> None:
    """Store each token in its slot. This is CANN's counterpart of `_npu_reshape_and_cache`."""
    require(cache_mode == "Norm", f"`cache_mode` {cache_mode!r} does not fit a plain cache")
    _store(key, value, key_cache, value_cache, "slot_mapping", slot_mapping)


def _store(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slots_name: str,
    slots: torch.Tensor,
) -> None:
    keys = arguments.read_half("key", key, ["tokens", "KV heads", "head size"])
    values = arguments.read("value", value, key.shape, key.dtype)
    tokens, kv_heads, head_size = key.shape
    slots = arguments.read(slots_name, slots, [tokens], torch.int32)
    Cache(key_cache, value_cache, kv_heads, head_size, key.dtype).write(slots, keys, values)
