"""All that the runner knows of a device."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.kernels import Candidate, Kernels, ModelShape


class Memory(NamedTuple):
    """In bytes."""

    total: int
    free: int
    held: int  # by this process
    transient: int  # how far above `held` the process has been since `reset_peak_memory`


class Device(ABC):
    name: str  # for messages
    torch_type: str
    dispatch_key: str
    dtypes: Sequence[torch.dtype]
    auto_dtypes: Sequence[torch.dtype]  # `--dtype auto` turns any other into the first of these
    workspace_share: float  # of total memory, kept free for what profiling cannot see
    default_cache_limit: int | None  # in bytes, when no memory flag is given

    # For several workers.
    collective_backend: str
    ray_resource: str
    has_all_collectives = True
    memory_is_shared = False  # between the workers of one host
    visibility_variable = ""

    torch_device: torch.device  # set by `open`
    kernels: Kernels  # set by the worker, once confirmed

    # These two run in the front end, and must not touch the device's runtime.

    @abstractmethod
    def default_block_size(self, head_size: int) -> int: ...

    @abstractmethod
    def check_shape(self, shape: ModelShape) -> None:
        """Raise OverlayError if the device cannot serve such a model."""

    @abstractmethod
    def open(self, index: int) -> None:
        """Take the device for this process."""

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def reset_peak_memory(self) -> None: ...

    @abstractmethod
    def candidates(self, shape: ModelShape) -> Mapping[str, Sequence[Candidate]]:
        """For each field of Kernels, the ways to compute it for this model, best first."""

    @abstractmethod
    def allocate_blocks(self, num_blocks: int, shape: ModelShape) -> Tensor:
        """One layer's K or V, with blocks along the first dimension."""

    # Whole blocks of a tensor from `allocate_blocks`. No block may be written twice in one call.

    def read_blocks(self, blocks: Tensor, ids: Sequence[int]) -> Tensor:
        """A copy on the device, in the plain format, with one block for each id."""
        return blocks.index_select(0, _index(blocks, ids))

    def write_blocks(self, blocks: Tensor, ids: Sequence[int], data: Tensor) -> None:
        """`data` is shaped as `read_blocks` gives it, and may be on the host."""
        blocks.index_copy_(0, _index(blocks, ids), data.to(blocks.device))

    def copy_blocks(
        self, blocks: Tensor, sources: Sequence[int], destinations: Sequence[int]
    ) -> None:
        """All are read before any is written."""
        self.write_blocks(blocks, destinations, self.read_blocks(blocks, sources))

    def zero_blocks(self, blocks: Tensor, ids: Sequence[int]) -> None:
        blocks.index_fill_(0, _index(blocks, ids), 0)

    # These two assume that the second dimension of `blocks` is the slot within a block.

    def read_slots(self, blocks: Tensor, slots: Tensor) -> Tensor:
        """One row of all heads for each int64 slot, by plain indexing."""
        return blocks.flatten(2).flatten(0, 1).index_select(0, slots)

    def write_slots(self, blocks: Tensor, slots: Tensor, rows: Tensor) -> None:
        blocks.flatten(2).flatten(0, 1).index_copy_(0, slots, rows)

    def upload(self, array: np.ndarray, dtype: torch.dtype) -> Tensor:
        """A copy on the device, converted on the host."""
        return torch.tensor(array, dtype=dtype, device="cpu").contiguous().to(self.torch_device)


def _index(blocks: Tensor, ids: Sequence[int]) -> Tensor:
    return torch.tensor(ids, dtype=torch.int64, device="cpu").to(blocks.device)
