"""Allocating, copying and zeroing caches that are several tensors a layer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import BlockKernel
from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
from ascend_overlay.devices.shapes import Page
from ascend_overlay.kv_cache.layout import Layout, SharedTensorGroup


class LayerCache(tuple[Tensor, ...]):
    """Such as K and V. Each tensor has the blocks along its first dimension."""

    def __new__(cls, *tensors: Tensor) -> Self:
        return super().__new__(cls, tensors)

    @property
    def device(self) -> torch.device:
        """vLLM's runner asks this of every cache."""
        return self[0].device


class StateCache(LayerCache):
    """A recurrent layer's, which is in the plain format on every device."""


def allocate_layer(device: Device, layout: Layout, num_blocks: int) -> LayerCache:
    tensors = [
        device.allocate_blocks(num_blocks, part)
        if isinstance(part, Page)
        # A request's first step zeroes its own.
        else torch.empty((num_blocks, *part.shape), dtype=part.dtype, device=device.torch_device)
        for part in layout
    ]
    return LayerCache(*tensors) if isinstance(layout[0], Page) else StateCache(*tensors)


def allocate_shared_tensors(
    device: Device, tensor_groups: Iterable[SharedTensorGroup], num_blocks: int
) -> dict[str, LayerCache]:
    caches: dict[str, LayerCache] = {}
    for layout, layers in tensor_groups:
        caches |= dict.fromkeys(layers, allocate_layer(device, layout, num_blocks))
    return caches


def copy_blocks(
    device: Device, caches: Iterable[Sequence[Tensor]], copies: Sequence[tuple[int, int]]
) -> None:
    """`copies` holds (source, destination) blocks. All are read before any is written."""
    if copies:
        sources, destinations = zip(*copies, strict=True)
        for kernel, blocks in _each_once(device, caches):
            kernel.copy(blocks, sources, destinations)


def zero_blocks(device: Device, caches: Iterable[Sequence[Tensor]], ids: Sequence[int]) -> None:
    if ids:
        for kernel, blocks in _each_once(device, caches):
            kernel.zero(blocks, sorted(set(ids)))


def block_kernel(device: Device, cache: Sequence[Tensor]) -> BlockKernel:
    return NATIVE_BLOCKS if isinstance(cache, StateCache) else device.blocks


def _each_once(
    device: Device, caches: Iterable[Sequence[Tensor]]
) -> Iterator[tuple[BlockKernel, Tensor]]:
    # Layers share tensors, and a second copy would read what the first wrote.
    for cache in {id(cache): cache for cache in caches}.values():
        for blocks in cache:
            yield block_kernel(device, cache), blocks
