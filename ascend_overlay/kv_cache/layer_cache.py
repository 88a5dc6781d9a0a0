"""Allocating and copying the blocks of layers whose K and V are separate tensors."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import ModelShape


class LayerCache(NamedTuple):
    key: torch.Tensor
    value: torch.Tensor

    @property
    def device(self) -> torch.device:
        """vLLM's runner asks this of every cache."""
        return self.key.device


def bytes_per_block(shape: ModelShape) -> int:
    """For one layer."""
    return 2 * shape.block_size * shape.num_kv_heads * shape.head_size * shape.dtype.itemsize


def allocate_layer(device: Device, shape: ModelShape, num_blocks: int) -> LayerCache:
    return LayerCache(*(device.allocate_blocks(num_blocks, shape) for _ in LayerCache._fields))


def copy_blocks(
    device: Device, caches: Iterable[LayerCache], copies: Sequence[tuple[int, int]]
) -> None:
    """`copies` holds (source, destination) blocks. All are read before any is written."""
    if not copies:
        return
    sources, destinations = zip(*copies, strict=True)
    for cache in caches:
        for blocks in cache:
            device.copy_blocks(blocks, sources, destinations)
