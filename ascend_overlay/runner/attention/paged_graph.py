"""A step in which every request has one token. All its numbers cross to the device in one copy.

They cross as int32 columns, one a request: its token, position, slot and context length, and then
its blocks. So the rows in use are the start of a graph's buffer, whatever the longest context is.
"""

import numpy as np
from torch import Tensor

from ascend_overlay.devices.batch import Batch, UploadedBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import AttentionInputs

TOKEN, POSITION, SLOT, CONTEXT, BLOCKS = range(5)


def as_columns(tokens: np.ndarray, slots: np.ndarray, batch: Batch, size: int) -> np.ndarray:
    """Padded to `size` requests. The padding uses block 0, which vLLM gives to no request."""
    rows, width = len(batch), -(-int(batch.context_lens.max()) // batch.block_size)
    columns = np.zeros((BLOCKS + width, size), np.int32)
    columns[:BLOCKS, :rows] = tokens, batch.context_lens - 1, slots, batch.context_lens
    columns[BLOCKS:, :rows] = batch.block_table[:, :width].T
    columns[CONTEXT, rows:] = 1
    return columns


class DecodeMetadata:
    """Stands in for an AttentionMetadata."""

    def __init__(self, device: Device, batch: Batch, columns: Tensor) -> None:
        self._write_cache = device.kernels.write_cache
        # Each in an allocation of its own, as the kernels had them when they were confirmed.
        self._slots = columns[SLOT].clone()
        on_device = {
            "context_lens": columns[CONTEXT].clone(),
            "block_table": columns.new_empty(len(batch), len(columns) - BLOCKS),
        }
        on_device["block_table"].copy_(columns[BLOCKS:].T)
        uploaded = UploadedBatch(**vars(batch), on_device=on_device)
        self._attend = device.kernels.decode(uploaded)

    def run(self, inputs: AttentionInputs, window: int | None = None) -> None:
        self._write_cache(inputs.key, inputs.value, inputs.cache, self._slots)
        self._attend(inputs)
