"""Random inputs for the trials, and caches that hold them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Pair, QuantParams
from ascend_overlay.devices.shapes import ModelShape, Page

Outcome = list[Pair]  # (found, expected)


class Scattered(NamedTuple):
    """A batch whose blocks lie scattered over a cache."""

    batch: Batch
    num_blocks: int
    slots: Tensor  # of every token of every context
    new: np.ndarray  # which of those tokens are queries


class Samples:
    def __init__(self, device: Device, shape: ModelShape) -> None:
        self._device = device
        self._shape = shape
        self._generator = torch.Generator().manual_seed(0)

    def _random(self, *size: int, scale: float = 1.0) -> Tensor:
        """Float32 values that the model's dtype holds exactly."""
        return self._rounded(
            torch.randn(size, generator=self._generator, dtype=torch.float32) * scale
        )

    def _rounded(self, values: Tensor) -> Tensor:
        return values.to(self._shape.dtype).float()

    def _projections(self, tokens: int) -> list[Tensor]:
        shape = self._shape
        heads = (shape.num_heads, shape.num_kv_heads, shape.num_kv_heads)
        return [self._random(tokens, count, shape.head_size) for count in heads]

    def _put(self, tensor: Tensor) -> Tensor:
        return self._move(tensor.to(self._shape.dtype, copy=True))

    def _move(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device.torch_device)

    def _scatter(self, query_lens: list[int], context_lens: list[int]) -> Scattered:
        contexts, size = np.array(context_lens), self._shape.block_size
        needed = -(-contexts // size)
        table = np.zeros((len(needed), needed.max()), dtype=np.int32)
        order = torch.randperm(needed.sum(), generator=self._generator).numpy()
        table[np.arange(needed.max()) < needed[:, None]] = order + 1  # vLLM pads with block 0
        batch = Batch(np.array(query_lens), contexts, table, size)
        positions = np.arange(contexts.max())
        slots = batch.slots(np.tile(positions, (len(batch), 1)))[positions < contexts[:, None]]
        new = batch.positions() + (contexts.cumsum() - contexts).repeat(query_lens)
        return Scattered(batch, len(order) + 1, torch.from_numpy(slots), new)

    def _cached(self, num_blocks: int, slots: Tensor, rows: Tensor) -> Tensor:
        """A cache tensor that holds `rows`, which are [tokens, heads, size]."""
        page = Page(self._shape.block_size, rows.shape[1], rows.shape[2], self._shape.dtype)
        blocks = self._device.allocate_blocks(num_blocks, page)
        self._device.write_slots(blocks, self._move(slots), self._put(rows.flatten(1)))
        return blocks

    def _cached_in_int8(
        self, num_blocks: int, slots: Tensor, rows: Tensor
    ) -> tuple[Tensor, QuantParams]:
        """Also rounds `rows`, in place, to what the cache then holds."""
        flat = rows.flatten(1)
        scale, offset = self._random(2, flat.shape[1])
        scale, offset = scale.abs() / 100 + 0.02, (offset * 9).round()
        whole = (flat / scale + offset).round().clamp(-128, 127)
        rows.copy_(((whole - offset) * scale).view_as(rows))
        page = Page(self._shape.block_size, rows.shape[1], rows.shape[2], torch.int8)
        blocks = self._device.allocate_blocks(num_blocks, page)
        self._device.write_slots(blocks, self._move(slots), self._move(whole.to(torch.int8)))
        return blocks, QuantParams(self._move(scale), self._move(offset))


def visible(queries: int, context: int, window: int | None = None) -> Tensor:
    """Which tokens of a context each of its last ones may see."""
    behind = torch.arange(context - queries, context)[:, None] - torch.arange(context)
    return (behind >= 0) & (behind < (window or context))


def attend(query: Tensor, key: Tensor, value: Tensor, seen: Tensor) -> Tensor:
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qghd,kgd->ghqk", grouped, key).masked_fill(~seen, -torch.inf)
    return torch.einsum("ghqk,kgd->qghd", scores.softmax(-1), value).flatten(1, 2)
