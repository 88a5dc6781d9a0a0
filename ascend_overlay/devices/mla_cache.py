"""Says how MLA's values lie within a block, and reads and writes them.

Transfers and the pool always see rows of tokens, in the model's order of channels. A card holds
DeepSeek's sizes as its operators want them instead:

- A rotated part has its even channels first, and then its odd ones.
- Dense attention over int8 latents has tiles: each token's first 32 bytes, then each one's next.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import BlockKernel
from ascend_overlay.devices.shapes import MLAShape

RANK, ROPE_SIZE = 512, 64
_TILE_BYTES = 32


class CacheOrder(NamedTuple):
    """Says in which of those two ways a layer's blocks differ from what a transfer carries."""

    in_halves: bool
    in_tiles: bool

    @classmethod
    def of(cls, device: Device, shape: MLAShape) -> "CacheOrder":
        """Return the order. It is the same whichever kernels pass their trials."""
        for_operators = not device.is_host and (shape.rank, shape.rope_size) == (RANK, ROPE_SIZE)
        return cls(for_operators, for_operators and shape.int8_cache and not shape.top_k)

    def view(self, cache: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the tensors for kernels. Tiles are [blocks, 1, tiles, tokens, 32 bytes]."""
        return [_as_tiles(blocks) for blocks in cache] if self.in_tiles else cache

    def converting(self, kernel: BlockKernel) -> BlockKernel:
        """Return a kernel that gives and takes blocks in the order of transfers."""
        if not self.in_halves:
            return kernel

        def read(blocks: Tensor, ids: Sequence[int]) -> Tensor:
            data = kernel.read(blocks, ids)
            if self.in_tiles:
                data = _as_tiles(data).transpose(2, 3).reshape(data.shape)
            return _transposed(data, 2) if data.shape[-1] == ROPE_SIZE else data

        def write(blocks: Tensor, ids: Sequence[int], data: Tensor) -> None:
            data = data.to(blocks.device)
            if data.shape[-1] == ROPE_SIZE:
                data = _transposed(data, ROPE_SIZE // 2)
            if self.in_tiles:
                by_token = data.flatten(2).unflatten(2, (-1, _TILE_BYTES // data.itemsize))
                data = by_token.transpose(1, 2).reshape(data.shape)
            kernel.write(blocks, ids, data)

        return kernel._replace(read=read, write=write)


def _as_tiles(blocks: Tensor) -> Tensor:
    return blocks.view(len(blocks), 1, -1, blocks.shape[1], _TILE_BYTES // blocks.itemsize)


def _transposed(x: Tensor, rows: int) -> Tensor:
    """Read the last dimension as a matrix: with 2 rows, channels 0 1 2 3 4 5 become 0 3 1 4 2 5."""
    return x.unflatten(-1, (rows, -1)).mT.flatten(-2)


class Slots:
    """Reads and writes a row at each of some slots, in any layer's tensor of rows or of tiles."""

    def __init__(self, index: Tensor, block_size: int) -> None:
        self.index = index  # int64, on the device
        self._block_size = block_size
        self._by_tiles: dict[int, Tensor] = {}

    @cached_property
    def skipping_padding(self) -> Tensor:
        """The slots, with -1 for those in block 0, which vLLM gives to no request."""
        return self.index.masked_fill(self.index < self._block_size, -1)

    def read(self, blocks: Tensor) -> Tensor:
        """Return [slots, size]."""
        found = blocks.flatten(0, -2).index_select(0, self._rows_in(blocks))
        return found.view(len(self.index), -1)

    def write(self, blocks: Tensor, rows: Tensor) -> None:
        """Write a tensor that has a row for each slot."""
        flat = blocks.flatten(0, -2)
        flat.index_copy_(0, self._rows_in(blocks), rows.reshape(-1, flat.shape[1]))

    def _rows_in(self, blocks: Tensor) -> Tensor:
        """Return the rows of the flattened cache that hold the slots, one for each tile.

        With 2 tiles and blocks of 4 tokens, slot 5 is token 1 of block 1: rows 9 and 13.
        """
        if blocks.dim() < 5:
            return self.index
        tiles, size = blocks.shape[2], self._block_size
        if tiles not in self._by_tiles:
            first = self.index + self.index // size * (size * (tiles - 1))
            steps = torch.arange(0, tiles * size, size, device=first.device)
            self._by_tiles[tiles] = (first[:, None] + steps).flatten()
        return self._by_tiles[tiles]
