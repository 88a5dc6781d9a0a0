"""Defines the backend of MLA over its compressed cache, and of the indexer that makes it sparse."""

from functools import cached_property

import numpy as np
import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionImplBase, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.selection import current_device
from ascend_overlay.kv_cache.block_layout import BlockRows
from ascend_overlay.kv_cache.layout import Layout
from ascend_overlay.runner.attention.base import (
    CacheKernels,
    Columns,
    GraphSupport,
    MetadataBuilder,
    OverlayBackend,
)
from ascend_overlay.runner.attention.decode_rows import DecodeRows, count_as_decodes
from ascend_overlay.runner.attention.mla_kernels import MLAStep
from ascend_overlay.runner.attention.paged import pages_of, rows_of_pages


class MLAMetadata:
    """Holds one step's numbers on the host. A replayed step needs no more than those."""

    def __init__(self, batch: Batch, slots: np.ndarray, decode_query_len: int = 1) -> None:
        self.batch = batch
        self.slots = slots
        self._decode_query_len = decode_query_len

    @cached_property
    def step(self) -> MLAStep:
        """The same with its slots on the device, which the layers run."""
        slots = current_device().upload(self.slots, torch.int64)
        return MLAStep(self.batch, slots, self._decode_query_len)


class MLAGraphSupport(GraphSupport[MLAMetadata]):
    """Serves MLA layers or their indexers, which both take each token as a row of a decode."""

    def __init__(self, block_size: int, decode_query_len: int) -> None:
        self._rows = DecodeRows(block_size)
        self._decode_query_len = decode_query_len

    def num_decodes(self, metadata: MLAMetadata) -> int | None:
        return count_as_decodes(metadata.batch, self._decode_query_len)

    def max_rows(self, max_model_len: int) -> int:
        return self._rows.max_rows(max_model_len)

    def prepare_for_replay(self, metadata: MLAMetadata, num_tokens: int) -> np.ndarray:
        return self._rows.pack(metadata.batch, metadata.slots, num_tokens)

    def build_from_columns(self, columns: Columns) -> MLAMetadata:
        slots, (batch,) = self._rows.unpack(columns)
        metadata = MLAMetadata(batch, columns.host[0])
        metadata.step = MLAStep(batch, slots)
        return metadata


class MLAMetadataBuilder(MetadataBuilder):
    layer_kind = "a compressed cache"

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MLAMetadata:
        batch = self.batch(common_attn_metadata)
        return MLAMetadata(batch, self.slots(common_attn_metadata), self.decode_query_len)

    def graph_support(self) -> GraphSupport | str:
        return MLAGraphSupport(self.kv_cache_spec.block_size, self.decode_query_len)


class NoopMLAImpl(AttentionImplBase):
    """Stands where vLLM's inner MLA layer builds an implementation and a prefill backend.

    Neither is ever called, as our wrapper of that layer attends. It keeps the layer's kernels here.
    """

    is_sparse = True  # it takes either kind of layer
    kernels: CacheKernels

    def __init__(self, **sizes: object) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "none"


class MLABackend(OverlayBackend):
    spec_type = MLAAttentionSpec

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[NoopMLAImpl]:
        return NoopMLAImpl

    @staticmethod
    def get_builder_cls() -> type[MLAMetadataBuilder]:
        return MLAMetadataBuilder

    @staticmethod
    def kernels_of(layer: nn.Module) -> CacheKernels:
        return layer.impl.kernels  # type: ignore[union-attr, return-value]

    @staticmethod
    def cache_layout(config: VllmConfig, name: str, spec: MLAAttentionSpec) -> Layout:
        model = config.model_config.hf_text_config
        if spec.head_size != model.kv_lora_rank + model.qk_rope_head_dim:  # an indexer's keys
            return pages_of(name, spec, [spec.head_size])
        latents, rotated = pages_of(name, spec, [model.kv_lora_rank, model.qk_rope_head_dim])
        return latents, rotated._replace(dtype=config.model_config.dtype)  # int8 is for latents

    @staticmethod
    def block_rows(config: VllmConfig, layer: nn.Module, layout: Layout) -> list[BlockRows]:
        return rows_of_pages(layout, total_heads=1)
