"""Caches in which every value tells which layer, block, row and head of the model it belongs to."""

from typing import NamedTuple

import numpy as np
import torch

from ascend_overlay.kv_cache.allocation import LayerCache
from ascend_overlay.kv_cache.block_layout import BlockBytes, HeadShard
from ascend_overlay.kv_cache.copier import BlockCopier
from tests.devices.shapes import block_kernel


class Whole(NamedTuple):
    """One tensor of the model, before it is divided among ranks."""

    layer: str
    part: int
    rows: int
    segments: list  # of (heads, bytes of one)

    def share(self, rank, ranks, group=0):
        segments = tuple(HeadShard.of(total, size, rank, ranks) for total, size in self.segments)
        return BlockBytes(self.layer, self.part, group, "uint8", "rows", self.rows, segments)


def truth(tensors, positions, seed):
    """By (layer, part), for each run: [position, row, head, byte]."""
    random = np.random.default_rng(seed)
    return {
        (each.layer, each.part): [
            random.integers(1, 256, (positions, each.rows, *run), np.uint8) for run in each.segments
        ]
        for each in tensors
    }


def held_by(tensor, values, rank, ranks):
    """[position, row, byte], divided as vLLM divides heads, with none of the product's code."""
    parts = []
    for run in values[tensor.layer, tensor.part]:
        heads = run.shape[2]
        spread = np.repeat(run, max(ranks // heads, 1), axis=2)
        parts.append(np.split(spread, ranks, axis=2)[rank].reshape(*run.shape[:2], -1))
    return np.concatenate(parts, 2)


def empty_worker(device, shard, blocks):
    """Its caches, and their BlockCopier."""
    parts = {}
    for tensor in shard:
        zeros = torch.zeros(blocks, tensor.rows, tensor.width, dtype=torch.uint8)
        parts.setdefault(tensor.layer, []).append(zeros.to(device.torch_device))
    caches = {layer: LayerCache(*tensors) for layer, tensors in parts.items()}
    for cache in caches.values():
        cache.block_kernel = block_kernel(device)
    return caches, BlockCopier(device, caches)
