"""Decodes in plain torch with no number from the host, so that a graph can hold it.

This is for attention that the chip has no operator for. A graph's shapes are fixed, so it reads
the same number of blocks for each request, whatever the context.
"""

import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch, UploadedBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Attend, AttentionInputs, AttentionKernel
from ascend_overlay.devices.native.attention import matmul_softmax
from ascend_overlay.devices.op import Candidate
from ascend_overlay.devices.shapes import AttentionShape
from ascend_overlay.math_utils import cdiv

# Beyond these, reading blocks that no request has is expected to cost more than a graph saves.
MAX_CONTEXT_LEN = 2048
MAX_GRAPH_REQUESTS = 8
_MAX_GATHERED = 2**24  # elements of K in one call, unless one request alone has more


class GatheredDecode:
    """Gathers each request's blocks by the table on the device, and masks what it does not see."""

    def __init__(self, device: Device, shape: AttentionShape) -> None:
        self._device = device
        self._shape = shape

    @property
    def max_context_len(self) -> int | None:
        """The longest context that a graph serves, or None if the window is always shorter."""
        window, block_size = self._shape.window or MAX_CONTEXT_LEN, self._shape.block_size
        return MAX_CONTEXT_LEN if window + block_size > MAX_CONTEXT_LEN else None

    def __call__(self, batch: Batch) -> Attend:
        device, shape = self._device, self._shape
        batch = batch.within_window()
        table = device.block_table_of(batch)
        if isinstance(batch, UploadedBatch):
            table = table[:, : cdiv(MAX_CONTEXT_LEN, batch.block_size)]
        length = table.shape[1] * batch.block_size
        columns = torch.arange(length, dtype=torch.int32, device=device.torch_device)
        ends = device.context_lens_of(batch).view(-1, 1, 1, 1)
        hidden = columns >= ends
        if batch.window:
            hidden |= columns < ends - batch.window
        mask = torch.zeros_like(hidden, dtype=shape.dtype).masked_fill_(hidden, -torch.inf)
        count = max(_MAX_GATHERED // (length * shape.num_kv_heads * shape.head_size), 1)
        parts = [slice(first, first + count) for first in range(0, len(table), count)]

        def read(blocks: Tensor, rows: slice) -> Tensor:
            by_head = -1, length, shape.num_kv_heads, shape.head_size
            gathered = device.gather_blocks(blocks, table[rows].flatten()).reshape(by_head)
            # An unused slot may hold another request's NaN, which a mask would not hide.
            return gathered.transpose(1, 2).masked_fill_(hidden[rows].mT, 0)

        def attend(inputs: AttentionInputs) -> None:
            for rows in parts:
                key, value = (read(blocks, rows) for blocks in inputs.cache)
                query = inputs.query[rows, :, None]
                options = inputs.scale, shape.soft_cap, inputs.sinks
                inputs.out[rows] = matmul_softmax(query, key, value, mask[rows], *options)[:, :, 0]

        return attend


def gathered_decode(device: Device, shape: AttentionShape) -> Candidate[AttentionKernel]:
    return Candidate("gathered blocks", GatheredDecode(device, shape))
