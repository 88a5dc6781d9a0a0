"""Defines the backend of vLLM's `Attention` layers, which keep full K and V or no cache at all."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionImpl, AttentionType, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec

from ascend_overlay.devices.kernels import AttentionInputs, QuantParams
from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops.attention import BIDIRECTIONAL
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import AttentionShape, Page
from ascend_overlay.errors import OverlayError
from ascend_overlay.kv_cache.allocation import LayerCache
from ascend_overlay.kv_cache.block_layout import BlockRows
from ascend_overlay.kv_cache.layout import Layout, block_bytes
from ascend_overlay.runner.attention.base import GraphSupport, MetadataBuilder, OverlayBackend
from ascend_overlay.runner.attention.paged_graph import PagedGraphSupport
from ascend_overlay.runner.attention.paged_metadata import (
    AttentionMetadata,
    EncoderMetadata,
    PagedKernels,
)

_TYPES = (AttentionType.DECODER, AttentionType.ENCODER_ONLY)


class PagedBackend(OverlayBackend):
    spec_type = AttentionSpec

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in _TYPES

    @staticmethod
    def get_impl_cls() -> type["PagedAttentionImpl"]:
        return PagedAttentionImpl

    @staticmethod
    def get_builder_cls() -> type["PagedMetadataBuilder"]:
        return PagedMetadataBuilder

    @staticmethod
    def kernels_of(layer: Attention) -> PagedKernels | None:
        return layer.impl.kernels

    @staticmethod
    def cache_layout(config: VllmConfig, name: str, spec: AttentionSpec) -> Layout:
        if not spec.head_size_v:  # one of `RowBackend`'s, whose row may stand for several tokens
            return (Page(spec.num_states, spec.num_kv_heads, spec.head_size, spec.dtype),)
        return pages_of(name, spec, [spec.head_size, spec.head_size_v])

    @staticmethod
    def block_rows(config: VllmConfig, layer: Attention, layout: Layout) -> list[BlockRows]:
        ranks = config.parallel_config.tensor_parallel_size
        num_kv_heads = layer.num_kv_heads * ranks
        if layer.num_kv_heads == 1:  # several ranks may hold the same head
            model = config.model_config
            if layer.is_draft_layer:
                model = config.speculative_config.draft_model_config
            sizes = model.model_arch_config
            if sizes.per_layer_overrides and not layer.is_draft_layer:  # as in Gemma 4
                sizes = sizes[extract_layer_index(layer.layer_name)]
            num_kv_heads = min(ranks, sizes.total_num_kv_heads)
        return rows_of_pages(layout, num_kv_heads)


def pages_of(name: str, spec: AttentionSpec, head_sizes: list[int]) -> tuple[Page, ...]:
    """Return a page for each head size, or refuse a layer whose spec needs other bytes."""
    pages = tuple(Page(spec.block_size, spec.num_kv_heads, size, spec.dtype) for size in head_sizes)
    if block_bytes(pages) != spec.unpadded_page_size_bytes:
        raise OverlayError(
            f"Layer {name} keeps a packed or compressed KV cache, which is not supported yet. "
            "Serve another model."
        )
    return pages


def rows_of_pages(layout: Layout, total_heads: int) -> list[BlockRows]:
    """Describe pages that hold a part of the model's `total_heads`, in the device's format."""
    pages = [page for page in layout if isinstance(page, Page)]
    if current_device().tiles_blocks:
        return [
            BlockRows("NZ tiles", 1, [(total_heads, x.block_size * x.head_size)]) for x in pages
        ]
    return [BlockRows("rows", x.block_size, [(total_heads, x.head_size)]) for x in pages]


class PagedMetadataBuilder(MetadataBuilder):
    layer_kind = "attention layers"

    def __init__(
        self,
        kv_cache_spec: AttentionSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        for name in layer_names:  # their cache is planned by now, and not yet allocated
            layers[name].impl.use_block_size(kv_cache_spec.block_size)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AttentionMetadata | EncoderMetadata:
        batch = self.batch(common_attn_metadata)
        if not common_attn_metadata.causal:
            return EncoderMetadata(batch.query_lens)
        slots = self.slots(common_attn_metadata)
        metadata = AttentionMetadata(current_device(), batch, slots, self.decode_query_len)
        metadata.mm_prefix_range = common_attn_metadata.mm_req_doc_ranges
        return metadata

    def graph_support(self) -> GraphSupport | str:
        layers = self.vllm_config.compilation_config.static_forward_context
        caches = [layers[name].kv_cache for name in self.layer_names]
        kernels = [layers[name].impl.kernels for name in self.layer_names]
        if not all(kernels):
            return "an encoder's layers"
        return PagedGraphSupport(kernels, caches[0], self.decode_query_len)


class PagedAttentionImpl(AttentionImpl, KernelUser):
    """Runs one of vLLM's `Attention` layers on the device's kernels."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **others: object,
    ) -> None:
        """Take any option: `admission/rules.py` lists those that are read, and refuses others."""
        self._is_causal = attn_type == AttentionType.DECODER
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.kv_cache_dtype = kv_cache_dtype
        config = get_current_vllm_config()
        if sliding_window and sliding_window >= config.model_config.max_model_len:
            sliding_window = None  # no context outgrows it, so no kernel needs a mask
        self.shape = AttentionShape(
            dtype=config.model_config.dtype,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=head_size,
            block_size=config.cache_config.block_size if self._is_causal else 0,
            window=sliding_window,
            soft_cap=logits_soft_cap or None,
            has_sinks=sinks is not None,
        )
        self._sinks = sinks  # the model's parameter, which is not loaded yet
        self._layers = config.compilation_config.static_forward_context
        self.kv_scales: Sequence[QuantParams] = ()  # of K and V, set by a loader for an int8 cache
        self.kernels: PagedKernels | None = None  # stays None for an encoder

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        if not self._is_causal:
            self._bidirectional = resolver.resolve(BIDIRECTIONAL, self.shape)
            return
        resolver.device.check_attention(self.shape)  # the config tells of one size only
        if self._sinks is not None:
            self._sinks = self._sinks.detach().to(self.shape.dtype)
        if owner := layer.kv_sharing_target_layer_name:
            self.kv_scales = self._layers[owner].impl.kv_scales
        self._kernels_for = partial(
            PagedKernels,
            resolver,
            int8_cache=bool(self.kv_scales),
            shares_cache=bool(owner),
            has_images=bool(layer.use_mm_prefix),
        )
        self.kernels = self._kernels_for(self.shape)

    def use_block_size(self, block_size: int) -> None:
        """Confirm the kernels again, if the layer's blocks are not of the size that was asked for.

        vLLM makes all pages equally large, so a layer with fewer bytes a token gets longer blocks.
        """
        if self.kernels is None or block_size == self.shape.block_size:
            return
        asked, self.shape = self.shape.block_size, self.shape._replace(block_size=block_size)
        try:
            self.kernels.device.check_attention(self.shape)
        except OverlayError as error:
            raise OverlayError(
                f"The model's layers differ in size, so at --block-size {asked} some get blocks of "
                f"{block_size} tokens, which the {self.kernels.device.name} cannot take. Lower "
                "--block-size, or use --disable-hybrid-kv-cache-manager."
            ) from error
        self.kernels = self._kernels_for(self.shape)

    def forward(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: LayerCache,
        attn_metadata: AttentionMetadata | EncoderMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM's profile run, before there is a cache
            return output.zero_()
        if key is None or value is None:  # its kernels read another layer's cache, and these sizes
            assert self.kernels is not None
            assert self.kernels.shares_cache
            key = value = query[:, : self.num_kv_heads]
        inputs = AttentionInputs(
            query, key, value, output, kv_cache, self.scale, self.kv_scales, self._sinks
        )
        if isinstance(attn_metadata, EncoderMetadata):
            attn_metadata.run(self._bidirectional, inputs)
        else:
            assert self.kernels is not None
            attn_metadata.run(self.kernels, inputs)
        return output


def use_int8_cache(layer: Attention, kv_scales: Sequence[QuantParams]) -> None:
    """Make a layer keep K and V in int8, with these scales."""
    layer.kv_cache_torch_dtype = torch.int8
    layer.impl.kv_scales = kv_scales
