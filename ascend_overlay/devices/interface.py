"""Defines all that the runner knows of a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch, UploadedBatch
from ascend_overlay.devices.exchange import DispatchOffer, ExchangeShape
from ascend_overlay.devices.kernels import BlockKernel, QuantWeight
from ascend_overlay.devices.op import Candidate, CandidateTable, K, Op, S
from ascend_overlay.devices.shapes import AttentionShape, Page


class Memory(NamedTuple):
    """Holds a measurement of the device's memory, in bytes."""

    total: int
    free: int
    held: int  # by this process
    transient: int  # how far above `held` the process has been since `reset_peak_memory`


class Graph(NamedTuple):
    """Holds the launches of one captured call."""

    replay: Callable[[], None]
    result: Tensor  # which each replay overwrites, as may another graph of the same pool
    num_updates: int = 0  # of launches whose lengths on the host each replay reads anew


# Captures what a function launches. Its graphs share their working memory.
GraphCapturer = Callable[[Callable[[], Tensor]], Graph]


class ProfileSettings(NamedTuple):
    """Says what one profiling session records, and where."""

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


class Event(Protocol):
    """Marks the work that had been queued when it was recorded."""

    def synchronize(self) -> None:
        """Wait for that work, and not for any that was queued later."""


class Device(ABC):
    """Describes a kind of device, and runs work on the one that this process has opened.

    It offers candidate kernels, and holds none that was chosen: layers and caches hold those.
    """

    name: str  # for messages
    torch_type: str
    dispatch_key: str
    dtypes: Sequence[torch.dtype]
    auto_dtypes: Sequence[torch.dtype]  # `--dtype auto` turns any other into the first of these
    workspace_share: float  # of total memory, kept free for what profiling cannot see
    # Else what --gpu-memory-utilization leaves free counts towards that share.
    reserves_within_utilization = False
    default_cache_limit: int | None  # in bytes, when no memory flag is given
    candidate_tables: Sequence[CandidateTable]
    has_latent_cache = True  # else MLA models keep full K and V
    has_int8_cache = True
    decodes_compressed_weights = False
    widens_int4 = False  # to int8 while loading, as its matmuls read no int4
    is_host = False  # so there are no copies to save
    replays_graphs = False
    saturates = False  # an overflow gives the largest value, and not inf
    max_cache_tensor_bytes: int | None = None  # of one layer's K or V
    tiles_blocks = False  # a block of K or V lies head by head, not token by token

    # For attention in plain torch.
    has_fused_attention = False  # whether torch's scaled_dot_product_attention has a kernel
    max_attention_scores: int  # of one head in one call

    # For several workers.
    collective_backend: str
    ray_resource: str
    has_all_collectives = True
    has_expert_parallelism = True
    max_collective_graphs: int | None = None
    memory_is_shared = False  # between the workers of one host
    visibility_variable = ""

    torch_device: torch.device  # set by `open`

    def __init__(self) -> None:
        self._constants: dict[str, Tensor] = {}

    # These three run in the front end, and must not touch the device's runtime.

    @abstractmethod
    def default_block_size(self, head_size: int) -> int: ...

    @abstractmethod
    def check_attention(self, shape: AttentionShape) -> None:
        """Raise OverlayError if the device cannot serve such attention over a cache."""

    def max_context_len(self, shape: AttentionShape) -> int | None:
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
    def new_stream(self) -> Callable[[], AbstractContextManager[object]]:
        """Return a context in which any thread queues work on a new stream, beside the model's."""

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def reset_peak_memory(self) -> None: ...

    @abstractmethod
    def release_memory(self) -> None:
        """Hand the memory that no tensor holds back, for other processes to use."""

    @abstractmethod
    def allocate_blocks(self, num_blocks: int, page: Page) -> Tensor:
        """Allocate one layer's K or V, with blocks along the first dimension."""

    def candidates(self, op: Op[S, K], shape: S) -> list[Candidate[K]]:
        """Return the device's own kernels for an operator at this shape, best first."""
        return [x for table in self.candidate_tables for x in table.candidates(self, op, shape)]

    def uses(self, op: Op[S, K], shape: S) -> bool:
        """Report whether the device runs an operator. It goes without an optional one it lacks."""
        return not op.optional or bool(self.candidates(op, shape))

    def constant(self, name: str, build: Callable[[], Tensor]) -> Tensor:
        """Return a tensor that all kernels share, such as a fixed mask. It is built once."""
        if name not in self._constants:
            self._constants[name] = build()
        return self._constants[name]

    def forget_constants(self) -> None:
        """Free those tensors. No graph may be left that reads one."""
        self._constants.clear()

    def compressed_linear(self, weight: QuantWeight, index: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the product with a W8A8SC weight, given on the host.

        No trial confirms it, as nothing but the card can decode the weight.
        """
        raise NotImplementedError

    def begin_serving(self) -> None:  # noqa: B027
        """Prepare for requests, once memory has been measured and the cache allocated."""

    def graph_capturer(self) -> GraphCapturer:
        """Return a capturer with a memory pool of its own, if the device `replays_graphs`."""
        raise NotImplementedError

    def dispatch_offer(self, shape: ExchangeShape, num_workers: int) -> DispatchOffer | None:
        """Return the device's own operators for sending tokens to experts, if any fit."""
        return None

    def profile(self, settings: ProfileSettings) -> Profile:
        """Make one profiling session. The host has none, as vLLM's own profiler records it."""
        raise NotImplementedError

    # These two assume that the second dimension of `blocks` is the slot within a block.

    def read_slots(self, blocks: Tensor, slots: Tensor) -> Tensor:
        """Return one row of all heads for each int64 slot, by plain indexing."""
        return blocks.flatten(2).flatten(0, 1).index_select(0, slots)

    def write_slots(self, blocks: Tensor, slots: Tensor, rows: Tensor) -> None:
        """Write one row of all heads to each int64 slot, by plain indexing."""
        blocks.flatten(2).flatten(0, 1).index_copy_(0, slots, rows)

    # These three serve plain torch's attention in every step, so must not go over a whole cache.
    # A device on which indexing would do that moves blocks with `kernel` first.

    def slot_reader(
        self, kernel: BlockKernel, slots: np.ndarray, block_size: int
    ) -> Callable[[Tensor], Tensor]:
        """Return a function that reads these slots from any layer's cache tensor."""
        index = self.upload(slots, torch.int64)
        return lambda blocks: self.read_slots(blocks, index)

    def gather_blocks(self, blocks: Tensor, ids: Tensor) -> Tensor:
        """Return a copy of some blocks, token by token. `ids` are on the device."""
        return blocks.index_select(0, ids)

    def write_cache_natively(
        self,
        kernel: BlockKernel,
        key: Tensor,
        value: Tensor,
        cache: Sequence[Tensor],
        slots: Tensor,
    ) -> None:
        """Write each token's key and value to its slot, in plain torch."""
        for blocks, rows in zip(cache, (key, value), strict=True):
            self.write_slots(blocks, slots.long(), rows.flatten(1))

    # None of these copies waits for a card, as each goes through pinned memory. torch's allocator
    # hands such a buffer out again only once its copy has run. No graph can capture them.

    def upload(self, array: np.ndarray, dtype: torch.dtype) -> Tensor:
        """Return a copy on the device, converted on the host."""
        return self._staged(array, dtype).to(self.torch_device, non_blocking=True)

    def upload_into(self, target: Tensor, array: np.ndarray) -> None:
        """Overwrite a contiguous tensor on the device, once the queued work has read it."""
        target.copy_(self._staged(array, target.dtype), non_blocking=True)

    def to_device(self, tensor: Tensor) -> Tensor:
        """Return a host's tensor on the device. One that is there already is returned as it is."""
        if self.is_host or not tensor.is_cpu:
            return tensor
        staged = self._pinned(tensor.shape, tensor.dtype).copy_(tensor)
        return staged.to(self.torch_device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Queue a copy on the model's stream. Return a function, for any thread, that awaits it."""
        copy = self._pinned(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)
        event = self.record_model_event()

        def wait() -> Tensor:
            event.synchronize()
            return copy

        return wait

    def record_event(self) -> Event:
        """Mark the work that this thread has queued so far. The host queues none."""
        raise NotImplementedError

    def record_model_event(self) -> Event:
        """Mark the work that is queued on the model's stream so far."""
        raise NotImplementedError

    def _pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=not self.is_host)

    def _staged(self, array: np.ndarray, dtype: torch.dtype) -> Tensor:
        staged = self._pinned(array.shape, dtype)
        if dtype is torch.bfloat16:  # which numpy lacks
            return staged.copy_(torch.tensor(array, device="cpu"))
        staged.numpy()[...] = array
        return staged

    def block_table_of(self, batch: Batch) -> Tensor:
        """Return a batch's block table, as int32 on the device."""
        if isinstance(batch, UploadedBatch):
            return batch.device_block_table
        return self.upload(batch.block_table, torch.int32)

    def context_lens_of(self, batch: Batch) -> Tensor:
        """Return a batch's context lengths, as int32 on the device."""
        if isinstance(batch, UploadedBatch):
            return batch.device_context_lens
        return self.upload(batch.context_lens, torch.int32)
