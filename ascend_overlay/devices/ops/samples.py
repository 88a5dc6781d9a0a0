"""Makes random inputs for the trials, and caches that hold them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import QuantParams
from ascend_overlay.devices.shapes import Page
from ascend_overlay.math_utils import cdiv

NUM_TOKENS = 19  # of most trials; no multiple of any tile


class ScatteredBatch(NamedTuple):
    """Describes a batch whose blocks lie scattered over a cache."""

    batch: Batch
    num_blocks: int
    slots: Tensor  # of every token of every context
    query_rows: np.ndarray  # which of those tokens are queries


class Samples:
    """Draws the inputs of one trial. They are the same each time, whatever ran before."""

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.generator = torch.Generator().manual_seed(0)

    def random(self, *size: int, scale: float = 1.0) -> Tensor:
        """Return float32 values on the host, which the trial's dtype holds exactly."""
        values = torch.randn(size, generator=self.generator, dtype=torch.float32)
        return self.rounded(values * scale)

    def rounded(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).float()

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator)

    def put(self, tensor: Tensor) -> Tensor:
        """Return a copy on the device, in the trial's dtype."""
        return self.move(tensor.to(self.dtype, copy=True))

    def put_side_by_side(self, tensors: Sequence[Tensor], dim: int) -> Sequence[Tensor]:
        """Return copies that are views of one tensor, as query and key are of the QKV product."""
        return self.put(torch.cat(list(tensors), dim)).split([x.shape[dim] for x in tensors], dim)

    def move(self, tensor: Tensor) -> Tensor:
        """Return the tensor on the device, in its own dtype."""
        return tensor.to(self.device.torch_device)

    def scatter(
        self, query_lens: list[int], context_lens: list[int], block_size: int
    ) -> ScatteredBatch:
        """Give each request its blocks, in a random order."""
        contexts = np.array(context_lens)
        needed = cdiv(contexts, block_size)
        table = np.zeros((len(needed), needed.max()), dtype=np.int32)
        order = self.permutation(needed.sum()).numpy()
        table[np.arange(needed.max()) < needed[:, None]] = order + 1  # vLLM pads with block 0
        batch = Batch(np.array(query_lens), contexts, table, block_size)
        positions = np.arange(contexts.max())
        slots = batch.slots(np.tile(positions, (len(batch), 1)))[positions < contexts[:, None]]
        query_rows = batch.positions() + (contexts.cumsum() - contexts).repeat(query_lens)
        return ScatteredBatch(batch, len(order) + 1, torch.from_numpy(slots), query_rows)

    def cached(self, num_blocks: int, block_size: int, slots: Tensor, rows: Tensor) -> Tensor:
        """Return a cache tensor that holds `rows`, which are [tokens, heads, size]."""
        return self._fill(num_blocks, block_size, slots, rows.to(self.dtype))

    def cached_in_int8(
        self, num_blocks: int, block_size: int, slots: Tensor, rows: Tensor
    ) -> tuple[Tensor, QuantParams]:
        """Return an int8 cache tensor and its scales, and round `rows` to what it holds."""
        flat = rows.flatten(1)
        scale = self.random(flat.shape[1]).abs() / 100 + 0.02
        offset = (self.random(flat.shape[1]) * 9).round()
        whole = (flat / scale + offset).round().clamp(-128, 127)
        rows.copy_(((whole - offset) * scale).view_as(rows))
        blocks = self._fill(num_blocks, block_size, slots, whole.view_as(rows).to(torch.int8))
        return blocks, QuantParams(self.move(scale), self.move(offset))

    def _fill(self, num_blocks: int, block_size: int, slots: Tensor, rows: Tensor) -> Tensor:
        _, num_heads, head_size = rows.shape
        page = Page(block_size, num_heads, head_size, rows.dtype)
        blocks = self.device.allocate_blocks(num_blocks, page)
        self.device.write_slots(blocks, self.move(slots), self.move(rows.flatten(1)))
        return blocks


def visible(queries: int, context: int, window: int | None = None, causal: bool = True) -> Tensor:
    """Return which tokens of a context each of its last ones may see."""
    behind = torch.arange(context - queries, context)[:, None] - torch.arange(context)
    return ((behind >= 0) | (not causal)) & (behind < (window or context))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seen: Tensor,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Compute one request's attention with every score written out. `query` is already scaled."""
    grouped = query.unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qghd,kgd->ghqk", grouped, key)
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    scores = scores.masked_fill(~seen, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.view(*scores.shape[:2], 1, 1))
    return torch.einsum("ghqk,kgd->qghd", (scores - total).exp(), value).flatten(1, 2)
