"""The float16 masks that the 310P's attention kernels read. All are built on the card."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.npu.base import TILE, to_nz

FIXED_SIDE = 2048  # the only size that the fixed-mask operators take


def padded(length: int) -> int:
    return -(-length // TILE) * TILE


class Masks:
    def __init__(self, device: Device) -> None:
        self._device = device

    def rows(self, positions: np.ndarray, window: int | None = None) -> Tensor:
        """A row for each position, hiding all it does not see: NZ [1, columns / 16, rows, 16]."""
        last_seen = np.pad(positions, (0, padded(len(positions)) - len(positions)))
        columns = self._arange(padded(int(positions.max()) + 1)).view(1, -1, 1, TILE)
        last = self._device.upload(last_seen, torch.int32).view(-1, 1)
        hidden = columns > last
        if window:
            hidden |= columns <= last - window
        return to_nz(self._fill(hidden, -torch.inf))

    @cached_property
    def square(self) -> Tensor:
        """For both flash attention kernels."""
        return self.rows(np.arange(FIXED_SIDE))

    @cached_property
    def splitfuse_v2(self) -> Tensor:
        """That kernel alone wants a plain matrix, and -10000 in place of -inf."""
        positions = self._arange(FIXED_SIDE)
        return self._fill(positions > positions.view(-1, 1), -10000.0)

    def _arange(self, length: int) -> Tensor:
        return torch.arange(length, dtype=torch.int32, device=self._device.torch_device)

    @staticmethod
    def _fill(hidden: Tensor, value: float) -> Tensor:
        return torch.zeros_like(hidden, dtype=torch.float16).masked_fill_(hidden, value)
