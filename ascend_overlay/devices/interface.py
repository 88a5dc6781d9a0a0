"""All that the runner knows of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch, UploadedBatch
from ascend_overlay.devices.kernels import BlockKernel, Candidate, Kernels, QuantWeight
from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
from ascend_overlay.devices.shapes import ModelShape, Page


class Memory(NamedTuple):
    """In bytes."""

    total: int
    free: int
    held: int  # by this process
    transient: int  # how far above `held` the process has been since `reset_peak_memory`


class Graph(NamedTuple):
    replay: Callable[[], None]
    result: Tensor  # which each replay overwrites, as may another graph of the same recorder


# Records what a function launches. Its graphs share their working memory.
Recorder = Callable[[Callable[[], Tensor]], Graph]


class ProfileSettings(NamedTuple):
    folder: str
    name: str  # with which the trace's own name begins
    records_host: bool
    records_device: bool
    schedule: tuple[int, int, int] | None  # the steps to wait, to warm up and to record
    options: Mapping[str, object]  # further arguments, as `torch.profiler.profile` names them


class Profile(Protocol):
    def start(self) -> None: ...

    def step(self) -> None: ...

    def stop(self) -> None: ...


class Device(ABC):
    name: str  # for messages
    torch_type: str
    dispatch_key: str
    dtypes: Sequence[torch.dtype]
    auto_dtypes: Sequence[torch.dtype]  # `--dtype auto` turns any other into the first of these
    workspace_share: float  # of total memory, kept free for what profiling cannot see
    default_cache_limit: int | None  # in bytes, when no memory flag is given
    has_latent_cache = True  # else MLA models keep full K and V
    has_int8_cache = True
    decodes_compressed_weights = False
    is_host = False  # so there are no copies to save
    replays_graphs = False
    max_cache_tensor_bytes: int | None = None  # of one layer's K or V
    tiles_blocks = False  # a block of K or V lies head by head, not token by token

    # For several workers.
    collective_backend: str
    ray_resource: str
    has_all_collectives = True
    has_expert_parallelism = True
    max_collective_graphs: int | None = None
    memory_is_shared = False  # between the workers of one host
    visibility_variable = ""

    torch_device: torch.device  # set by `open`
    kernels: Kernels  # set by the worker, once confirmed
    blocks: BlockKernel = NATIVE_BLOCKS  # for tensors from `allocate_blocks`; set on confirming

    # These three run in the front end, and must not touch the device's runtime.

    @abstractmethod
    def default_block_size(self, head_size: int) -> int: ...

    @abstractmethod
    def check_shape(self, shape: ModelShape) -> None:
        """Raise OverlayError if the device cannot serve such a model."""

    def max_context_len(self, shape: ModelShape) -> int | None:
        """Return the most tokens that attention takes for one request, if it has a limit."""
        return None

    @abstractmethod
    def open(self, index: int) -> None:
        """Take the device for this process."""

    @abstractmethod
    def seed(self, seed: int) -> None: ...

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def enter_thread(self) -> None:
        """Let this thread queue work too, in one order with the model's."""

    @abstractmethod
    def wait_for_queued_work(self) -> None:
        """Unlike `synchronize`, not for what other threads queue meanwhile."""

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def reset_peak_memory(self) -> None: ...

    @abstractmethod
    def candidates(self, shape: ModelShape) -> Mapping[str, Sequence[Candidate]]:
        """For each field of Kernels that this model needs, the ways to compute it, best first."""

    @abstractmethod
    def allocate_blocks(self, num_blocks: int, page: Page) -> Tensor:
        """One layer's K or V, with blocks along the first dimension."""

    def compressed_linear(self, matrix: QuantWeight, index: Tensor) -> Callable[[Tensor], Tensor]:
        """From host tensors. No trial confirms it, as nothing but the card can decode them."""
        raise NotImplementedError

    def begin_serving(self) -> None:  # noqa: B027
        """Once memory has been measured and the cache allocated."""

    def recorder(self) -> Recorder:
        """Only if the device `replays_graphs`."""
        raise NotImplementedError

    def profile(self, settings: ProfileSettings) -> Profile:
        """Makes one profiling session. The host has none, as vLLM's own profiler records it."""
        raise NotImplementedError

    # These two assume that the second dimension of `blocks` is the slot within a block.

    def read_slots(self, blocks: Tensor, slots: Tensor) -> Tensor:
        """One row of all heads for each int64 slot, by plain indexing."""
        return blocks.flatten(2).flatten(0, 1).index_select(0, slots)

    def write_slots(self, blocks: Tensor, slots: Tensor, rows: Tensor) -> None:
        blocks.flatten(2).flatten(0, 1).index_copy_(0, slots, rows)

    # These two serve plain torch's attention in every step, so must not go over a whole cache.

    def slot_reader(self, slots: np.ndarray, block_size: int) -> Callable[[Tensor], Tensor]:
        index = self.upload(slots, torch.int64)
        return lambda blocks: self.read_slots(blocks, index)

    def write_cache_natively(
        self, key: Tensor, value: Tensor, cache: Sequence[Tensor], slots: Tensor
    ) -> None:
        for blocks, rows in zip(cache, (key, value), strict=True):
            self.write_slots(blocks, slots.long(), rows.flatten(1))

    def upload(self, array: np.ndarray, dtype: torch.dtype) -> Tensor:
        """A copy on the device, converted on the host."""
        return torch.tensor(array, dtype=dtype, device="cpu").contiguous().to(self.torch_device)

    def field_of(self, batch: Batch, name: str) -> Tensor:
        """Its `block_table` or `context_lens`, as int32 on the device."""
        if isinstance(batch, UploadedBatch):
            return batch.on_device[name]
        return self.upload(getattr(batch, name), torch.int32)
