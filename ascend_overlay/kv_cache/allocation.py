"""Allocates, copies and zeroes caches that are several tensors a layer."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import BlockKernel
from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
from ascend_overlay.devices.shapes import Page
from ascend_overlay.kv_cache.block_layout import BlockRows
from ascend_overlay.kv_cache.layout import Layout


class LayerCache(tuple[Tensor, ...]):
    """Holds one layer's cache tensors, such as K and V, each with blocks along dimension 0."""

    block_kernel: BlockKernel = NATIVE_BLOCKS
    block_rows: Sequence[BlockRows] = ()  # for each tensor, as the layer's backend describes it
    base: "LayerCache | None" = None  # whose tensors these are views of

    def __new__(cls, *tensors: Tensor) -> Self:
        return super().__new__(cls, tensors)

    @property
    def device(self) -> torch.device:
        """The device of its tensors, which vLLM's runner asks of every cache."""
        return self[0].device


class StateCache(LayerCache):
    """Holds a recurrent layer's states, which are in the plain format on every device."""


def allocate_layer(
    device: Device, layout: Layout, num_blocks: int, block_kernel: BlockKernel = NATIVE_BLOCKS
) -> LayerCache:
    """Allocate the tensors of one layer, whose blocks `block_kernel` is to move."""
    tensors = [
        device.allocate_blocks(num_blocks, part)
        if isinstance(part, Page)
        # No state is read before it is written, as a new request starts from zeros.
        else torch.empty((num_blocks, *part.shape), dtype=part.dtype, device=device.torch_device)
        for part in layout
    ]
    cache = LayerCache(*tensors) if isinstance(layout[0], Page) else StateCache(*tensors)
    cache.block_kernel = block_kernel
    return cache


def view_layer(device: Device, base: LayerCache, layout: Layout) -> LayerCache:
    """Return a cache of another layout on the same memory. Its pages must have as many bytes."""
    pairs = zip(base, allocate_layer(device, layout, num_blocks=1), strict=True)
    cache = LayerCache(*(blocks.view(-1, *sample.shape[1:]) for blocks, sample in pairs))
    cache.block_kernel, cache.base = base.block_kernel, base
    return cache


def copy_blocks(caches: Iterable[LayerCache], copies: Sequence[tuple[int, int]]) -> None:
    """Copy each (source, destination) block. All are read before any is written."""
    if copies:
        sources, destinations = zip(*copies, strict=True)
        for kernel, blocks in _each_tensor_once(caches):
            kernel.copy(blocks, sources, destinations)


def zero_blocks(caches: Iterable[LayerCache], ids: Sequence[int]) -> None:
    """Zero these blocks in every tensor of the caches."""
    if ids:
        for kernel, blocks in _each_tensor_once(caches):
            kernel.zero(blocks, sorted(set(ids)))


def _each_tensor_once(caches: Iterable[LayerCache]) -> Iterator[tuple[BlockKernel, Tensor]]:
    # Layers share tensors, and a second copy would read what the first wrote.
    owners = (cache.base or cache for cache in caches)
    for cache in {id(cache): cache for cache in owners}.values():
        for blocks in cache:
            yield cache.block_kernel, blocks
