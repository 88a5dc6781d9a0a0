"""Describes the bytes of device memory that a launch touches, and finds where two launches meet."""

import math
from collections.abc import Sequence

import numpy as np
import torch

# As in `tensor[blocks, :, offsets]`: for each leading dimension, its indices or None for all.
Indices = Sequence[torch.Tensor | None]

_NO_INDICES: dict[int, np.ndarray] = {}


class Region:
    """Names a tensor's bytes, or those that `indices` select. It does not keep them alive."""

    __slots__ = ("_runs", "address", "indices", "itemsize", "numel", "shape", "strides")

    def __init__(self, tensor: torch.Tensor, indices: Indices = ()) -> None:
        self.address = tensor.data_ptr()
        self.shape = tensor.shape
        self.strides = tensor.stride()
        self.itemsize = tensor.itemsize
        self.indices = _NO_INDICES
        self._runs: tuple[np.ndarray, int] | None = None
        # How many values it has. Those that a stride of 0 repeats count once.
        self.numel = tensor.numel()
        if indices or 0 in self.strides:
            self.indices = {
                dim: np.array(index.numpy())
                for dim, index in enumerate(indices)
                if index is not None
            }
            chosen = np.broadcast(*self.indices.values()).size if self.indices else 1
            self.numel = chosen * math.prod([size for _, size in self._whole_dimensions()])

    def spans(self, address: int) -> bool:
        """Return whether an address lies between the whole tensor's first and last value."""
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return self.address <= address <= self.address + last * self.itemsize

    def overlaps(self, other: "Region") -> bool:
        """Return whether the two share a byte."""
        if not (self.numel and other.numel):
            return False
        (starts, length), (other_starts, other_length) = self._as_runs(), other._as_runs()
        if starts[0] >= other_starts[-1] + other_length or other_starts[0] >= starts[-1] + length:
            return False
        first = np.searchsorted(starts, other_starts - length, side="right")
        return bool((first < np.searchsorted(starts, other_starts + other_length)).any())

    def _whole_dimensions(self) -> list[tuple[int, int]]:
        """Return the stride and size of each dimension that is neither indexed nor repeated."""
        return [
            (stride, size)
            for dim, (stride, size) in enumerate(zip(self.strides, self.shape, strict=True))
            if dim not in self.indices and (stride or not size)
        ]

    def _as_runs(self) -> tuple[np.ndarray, int]:
        """Return the sorted addresses of its runs of adjacent bytes, and the length of each."""
        if self._runs is None:
            starts = np.zeros(1, np.int64)
            for dim, index in self.indices.items():
                starts = starts + index.astype(np.int64) % self.shape[dim] * self.strides[dim]
            length = 1
            for stride, size in sorted(self._whole_dimensions()):
                if stride == length:
                    length *= size
                else:
                    starts = np.add.outer(starts, np.arange(size) * stride)
            addresses = self.address + np.sort(starts, axis=None) * self.itemsize
            self._runs = addresses, length * self.itemsize
        return self._runs
