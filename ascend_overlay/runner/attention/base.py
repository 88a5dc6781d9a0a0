"""Defines what an attention backend owns: its metadata, cache layout, memory profile and graphs.

vLLM describes each step to a backend's builder, and hands the metadata that it builds to each of
the backend's layers.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.worker.cpu.input_batch import InputBatch

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.kernels import BlockKernel
from ascend_overlay.devices.selection import current_device
from ascend_overlay.kv_cache.block_layout import BlockRows
from ascend_overlay.kv_cache.layout import Layout

Metadata = TypeVar("Metadata")


class CacheKernels(Protocol):
    """Holds the kernels that are bound to one layer with a cache."""

    @property
    def key(self) -> Hashable:
        """Equal for layers that do the same work, which then share what a step prepares."""

    @property
    def blocks(self) -> BlockKernel:
        """Moves the blocks of the layer's cache."""

    def profile(self, batch: Batch) -> None:
        """Run a batch on zeros, over a cache of one block, to measure the memory that it takes."""


class OverlayBackend(AttentionBackend):
    """Serves one kind of layer. Any module of this package may define one."""

    supported_dtypes: ClassVar[list[torch.dtype]] = list(current_device().dtypes)
    spec_type: ClassVar[type[KVCacheSpec]]  # of its layers' caches

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # the one name that vLLM's list of backends leaves to others

    @staticmethod
    @abstractmethod
    def kernels_of(layer: nn.Module) -> CacheKernels | None:
        """Return the kernels that are bound to one of its layers, or None if it has no cache."""

    @staticmethod
    @abstractmethod
    def cache_layout(config: VllmConfig, name: str, spec: KVCacheSpec) -> Layout:
        """Return what layer `name` keeps for each block. The engine, with no model, asks too."""

    @staticmethod
    @abstractmethod
    def block_rows(config: VllmConfig, layer: nn.Module, layout: Layout) -> list[BlockRows]:
        """Say, for the KV connectors, which heads lie where in a block of each tensor."""


def cache_kernels(layer: nn.Module) -> CacheKernels | None:
    """Return the kernels that are bound to a layer, or None if it has no cache."""
    if not isinstance(layer, AttentionLayerBase):
        return None
    return layer.get_attn_backend().kernels_of(layer)


def backend_of_spec(spec: KVCacheSpec) -> type[OverlayBackend]:
    """Return the backend whose `spec_type` is the nearest base class of `spec`."""
    backends = _backends_by_spec_type()
    return next(backends[kind] for kind in type(spec).__mro__ if kind in backends)


@cache
def _backends_by_spec_type() -> dict[type, type[OverlayBackend]]:
    names = (each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]))
    modules = (import_module(f"{__package__}.{name}") for name in names)
    classes = (x for module in modules for x in vars(module).values() if isinstance(x, type))
    backends: dict[type, type[OverlayBackend]] = {}
    for each in classes:
        if issubclass(each, OverlayBackend) and "spec_type" in vars(each):
            first = backends.setdefault(each.spec_type, each)
            if first is not each:
                raise TypeError(f"{each.__name__} and {first.__name__} have the same spec_type.")
    return backends


class Columns(NamedTuple):
    """Holds a decode step's numbers on both sides, as int32 with a column for each token.

    Each row is contiguous. In a graph, both matrices are overwritten before each replay.
    """

    host: np.ndarray
    device: Tensor

    def rows(self, which: slice) -> "Columns":
        return Columns(self.host[which], self.device[which])


class GraphSupport(ABC, Generic[Metadata]):
    """Lets decode steps over the layers of one metadata builder be replayed."""

    max_requests: int | None = None  # of a graph, if larger ones would be slower than eager steps

    @abstractmethod
    def num_decodes(self, metadata: Metadata) -> int | None:
        """Return a step's number of requests, if each has a decode's tokens and may be replayed."""

    @abstractmethod
    def max_rows(self, max_model_len: int) -> int:
        """Return the most rows that `prepare_for_replay` gives."""

    @abstractmethod
    def prepare_for_replay(self, metadata: Metadata, num_tokens: int) -> np.ndarray:
        """Return a step's numbers in `num_tokens` columns. Padding uses block 0."""

    @abstractmethod
    def build_from_columns(self, columns: Columns) -> object:
        """Return what the layers get as their metadata. A graph holds what this launches.

        There may be more rows than the step has, with zeros or an earlier step's numbers.
        """

    def is_worth_padding(self, num_reqs: int, size: int) -> bool:
        """Return whether a replay for `size` requests is expected to beat an eager step."""
        return True

    @property
    def can_trace(self) -> bool:
        """Whether the host may trace these layers, through the two methods below."""
        return False

    def prepare_for_trace(self, metadata: Metadata) -> tuple[Tensor, ...] | None:
        """Return a step's numbers as a trace's inputs, or None if this step cannot use one."""
        raise NotImplementedError

    def build_from_trace(self, inputs: Sequence[Tensor]) -> object:
        """Return what the layers get while they are traced. It must read nothing but `inputs`."""
        raise NotImplementedError


def decode_query_len(config: VllmConfig) -> int:
    """Return how many tokens a request has in a decode step: its last one, and its drafts."""
    return 1 + config.num_speculative_tokens


class MetadataBuilder(AttentionMetadataBuilder):
    """Builds one step's metadata from the numbers that vLLM keeps on the host."""

    layer_kind: ClassVar[str]  # for messages, such as "recurrent layers"

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.decode_query_len = decode_query_len(vllm_config)

    def graph_support(self) -> GraphSupport | str:
        """Return the means to replay its layers, or what it is that no graph takes."""
        return self.layer_kind

    def note_requests(self, batch: InputBatch) -> None:
        """Learn which requests the next `build` is for. A made-up step comes without this call."""

    def batch(self, common: CommonAttentionMetadata) -> Batch:
        """Return the step's requests, in views of vLLM's buffers."""
        starts = common.query_start_loc.numpy()
        return Batch(
            query_lens=starts[1:] - starts[:-1],
            context_lens=common.seq_lens.numpy(),
            block_table=common.block_table_tensor.numpy(),
            block_size=self.kv_cache_spec.block_size,
        )

    def slots(self, common: CommonAttentionMetadata) -> np.ndarray:
        """Return the cache slot of each token."""
        # A dummy run marks its slots -1. They go to block 0, which vLLM gives to no request.
        return np.maximum(common.slot_mapping.numpy(), 0)


def get_attn_metadata(layer_name: str, kind: type[Metadata]) -> Metadata | None:
    """Return a layer's metadata. There is none in vLLM's profile run, before there is a cache."""
    by_layer = get_forward_context().attn_metadata
    return by_layer[layer_name] if by_layer else None


@contextmanager
def kv_connector_layer_hooks(layer_names: Sequence[str]) -> Iterator[None]:
    """Wait for these layers' loads before the body, and start their saves after it.

    vLLM does so only around its own attention layers, and no Python runs within a replay.
    """
    connector = get_kv_transfer_group() if has_kv_transfer_group() else None
    if connector is None or not connector.has_connector_metadata():
        yield
        return
    for name in layer_names:
        connector.wait_for_layer_load(name)
    yield
    for name in layer_names:
        connector.save_kv_layer(name, None, None)
