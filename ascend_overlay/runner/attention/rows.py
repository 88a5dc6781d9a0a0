"""Defines the backend of caches that are one tensor of rows, which all heads share.

DeepSeek-V4 has two kinds. One keeps a row for each of the last tokens: attention's window, or a
compressor's state. The other keeps a compressed row for every few tokens of the whole context.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1 import kv_cache_interface
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.core import single_type_kv_cache_manager

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.kernels import BlockKernel
from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops.cache import BLOCKS
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import Page
from ascend_overlay.kv_cache.allocation import LayerCache
from ascend_overlay.kv_cache.block_layout import BlockRows
from ascend_overlay.kv_cache.layout import Layout
from ascend_overlay.math_utils import cdiv
from ascend_overlay.runner.attention.base import (
    Columns,
    GraphSupport,
    MetadataBuilder,
    get_attn_metadata,
)
from ascend_overlay.runner.attention.decode_rows import DecodeRows, count_as_decodes
from ascend_overlay.runner.attention.paged import PagedBackend, rows_of_pages
from ascend_overlay.runner.attention.row_steps import (
    CompressedStep,
    RowStep,
    TokenPlaces,
    WindowStep,
)
from ascend_overlay.version_gates.adapter import describe_cache

Step = TypeVar("Step", bound=RowStep)


class RowLayout(NamedTuple):
    """Describes one such cache."""

    page: Page
    ratio: int = 1  # tokens that make a compressed row, in this cache or from it
    window: int | None = None  # tokens that are kept, a row each; None for compressed rows

    @property
    def tokens_per_row(self) -> int:
        return 1 if self.window else self.ratio

    @property
    def block_size(self) -> int:
        """The tokens of a block, which is what vLLM counts."""
        return self.page.block_size * self.tokens_per_row

    def step(self, batch: Batch, slots: Tensor) -> RowStep:
        kind = WindowStep if self.window else CompressedStep
        return kind(current_device(), batch, slots, self.ratio)


class RowMetadata:
    """Holds one step's numbers on the host. A replayed step needs no more than those."""

    def __init__(self, layout: RowLayout, batch: Batch) -> None:
        self.layout, self.batch = layout, batch

    @cached_property
    def places(self) -> TokenPlaces:
        return TokenPlaces(self.batch, self.layout.tokens_per_row)

    @property
    def slots(self) -> np.ndarray:
        """The slot of each token's row. One that closes none has block 0, which no request has."""
        places, layout = self.places, self.layout
        slots = places.slots(places.requests, places.num_rows - 1, layout.page.block_size)
        return slots * places.is_closing

    @cached_property
    def step(self) -> RowStep:
        """The same with its slots on the device, which the layers run."""
        slots = current_device().upload(self.slots[self.places.is_closing], torch.int64)
        return self.layout.step(replace(self.batch, window=self.layout.window), slots)


class RowGraphSupport(GraphSupport[RowMetadata]):
    """Takes each token as a decode whose context counts the cache's rows."""

    def __init__(self, layout: RowLayout, decode_query_len: int) -> None:
        self._layout = layout
        self._rows = DecodeRows(layout.page.block_size, [layout.window])
        self._decode_query_len = decode_query_len

    def num_decodes(self, metadata: RowMetadata) -> int | None:
        return count_as_decodes(metadata.batch, self._decode_query_len)

    def max_rows(self, max_model_len: int) -> int:
        return self._rows.max_rows(cdiv(max_model_len, self._layout.tokens_per_row))

    def prepare_for_replay(self, metadata: RowMetadata, num_tokens: int) -> np.ndarray:
        batch, places = metadata.batch, metadata.places
        if self._layout.window:  # first, as a state's table has an entry for every few tokens
            batch = replace(batch, window=self._layout.window).within_window()
        else:
            table, size = batch.block_table[places.requests], self._layout.page.block_size
            batch = Batch(np.ones_like(places.num_rows), places.num_rows, table, size)
        return self._rows.pack(batch, metadata.slots, num_tokens)

    def build_from_columns(self, columns: Columns) -> RowMetadata:
        slots, (batch,) = self._rows.unpack(columns)
        metadata = RowMetadata(self._layout, batch)
        metadata.step = self._layout.step(batch, slots)
        return metadata


class RowMetadataBuilder(MetadataBuilder):
    layer_kind = "caches of rows"

    @cached_property
    def _layout(self) -> RowLayout:
        layers = self.vllm_config.compilation_config.static_forward_context
        return cast(RowCache, layers[self.layer_names[0]]).layout

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> RowMetadata:
        return RowMetadata(self._layout, self.batch(common_attn_metadata))

    def graph_support(self) -> GraphSupport | str:
        return RowGraphSupport(self._layout, self.decode_query_len)


@dataclass
class RowKernels:
    key: Hashable
    blocks: BlockKernel
    profile: Callable[[Batch], None]


class RowBackend(PagedBackend):
    """Shares its kind of spec with `PagedBackend`, which therefore gives the cache's layout."""

    @staticmethod
    def get_builder_cls() -> type[RowMetadataBuilder]:
        return RowMetadataBuilder

    @staticmethod
    def kernels_of(layer: "RowCache") -> RowKernels:  # type: ignore[override]
        return layer.kernels

    @staticmethod
    def block_rows(config: VllmConfig, layer: nn.Module, layout: Layout) -> list[BlockRows]:
        return rows_of_pages(layout, total_heads=1)


class Rows(NamedTuple, Generic[Step]):
    """Holds a cache within one step."""

    step: Step
    blocks: Tensor

    def write(self, rows: Tensor) -> None:
        self.step.write(self.blocks, rows)


class RowCache(nn.Module, AttentionLayerBase, KernelUser):
    """Stands for one cache among vLLM's attention layers. The layer that owns it does the work."""

    kv_cache: LayerCache
    kernels: RowKernels

    def __init__(self, name: str, layout: RowLayout) -> None:
        super().__init__()
        self.layer_name, self.layout = name, layout
        self.profile_with(RowCache, lambda batch: None)
        get_current_vllm_config().compilation_config.static_forward_context[name] = self

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        blocks = resolver.resolve(BLOCKS, self.layout.page)
        self.kernels = RowKernels(self._profile_key, blocks, self._profile)

    def profile_with(self, key: Hashable, profile: Callable[[Batch], None]) -> None:
        """Let the memory profile run the owner's work. Of those with one key, it runs one."""
        self._profile_key, self._profile = key, profile

    def get_attn_backend(self) -> type[RowBackend]:
        return RowBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> Any:
        return describe_cache(
            kv_cache_interface,
            single_type_kv_cache_manager,
            self.layout.window,
            block_size=self.layout.block_size,
            tokens_per_state=self.layout.tokens_per_row,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=self.layout.page.head_size,
            head_size_v=0,
            dtype=self.layout.page.dtype,
        )

    get_kv_cache_spec = get_kv_cache_config  # its name before vLLM 0.35

    def has_step(self) -> bool:
        """Return False in vLLM's profile run, and in an idle engine's eager step."""
        return get_attn_metadata(self.layer_name, RowMetadata) is not None

    def in_this_step(self) -> Rows:
        metadata = get_attn_metadata(self.layer_name, RowMetadata)
        assert metadata is not None
        return Rows(metadata.step, self.kv_cache[0])

    def made_up(self, batch: Batch) -> Rows:
        """Return a cache of one block, which stands for all of a batch's."""
        device, layout = current_device(), self.layout
        width = cdiv(int(batch.context_lens.max()), layout.block_size)
        table = np.zeros((len(batch), width), np.int32)
        metadata = RowMetadata(
            layout, replace(batch, block_table=table, block_size=layout.block_size)
        )
        if batch.num_tokens == len(batch) and not device.is_host:  # as the graph runner gives it
            support = RowGraphSupport(layout, decode_query_len=1)
            matrix = support.prepare_for_replay(metadata, len(batch))
            metadata = support.build_from_columns(
                Columns(matrix, device.upload(matrix, torch.int32))
            )
        return Rows(metadata.step, device.allocate_blocks(1, layout.page).zero_())
