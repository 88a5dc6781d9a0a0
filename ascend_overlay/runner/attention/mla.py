"""Defines the backend of MLA over its compressed cache, and of the indexer that makes it sparse."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionImplBase, CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from ascend_overlay.devices.batch import Batch, PackedBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import (
    Attend,
    AttendMLA,
    AttentionInputs,
    MLAInputs,
    MLAKernel,
    QuantParams,
    Select,
)
from ascend_overlay.devices.native.quantized import to_int8
from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.ops import mla as ops
from ascend_overlay.devices.ops.attention import EXPANDED_PREFILL
from ascend_overlay.devices.ops.cache import BLOCKS
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import IndexerShape, MLAShape
from ascend_overlay.kv_cache.allocation import allocate_layer
from ascend_overlay.kv_cache.block_layout import BlockRows
from ascend_overlay.kv_cache.layout import Layout
from ascend_overlay.runner.attention.base import CacheKernels, MetadataBuilder, OverlayBackend
from ascend_overlay.runner.attention.paged import pages_of, rows_of_pages
from ascend_overlay.runner.attention.phases import Phase, prepare_parts

T = TypeVar("T")


class MLATokens(NamedTuple):
    """Holds what one layer has computed for a step's tokens."""

    query: Tensor  # [T, H, D], without the rotated part
    query_rope: Tensor
    latent: Tensor  # [T, rank]
    key_rope: Tensor  # [T, 1, rope size]
    selected: Tensor | None

    def take(self, tokens: slice) -> "MLATokens":
        selected = None if self.selected is None else self.selected[tokens]
        query, query_rope, latent, key_rope = (x[tokens] for x in self[:4])
        return MLATokens(query, query_rope, latent, key_rope, selected)


class MLAWeights(NamedTuple):
    """Holds what one layer keeps from step to step."""

    key_up: Tensor  # [H, D, rank]
    value_up: Tensor  # [H, rank, value size]
    cache: Sequence[Tensor]
    scale: float
    latent_scale: QuantParams | None = None


_AttendPart = Callable[[MLATokens, MLAWeights], Tensor]


class MLAKernels:
    """Holds the kernels of one MLA layer."""

    def __init__(self, resolver: Resolver, shape: MLAShape, int8_cache: bool) -> None:
        self.device = resolver.device
        self.shape = shape
        self.int8_cache = int8_cache
        self.key = shape, int8_cache
        self.blocks = resolver.resolve(BLOCKS, shape.pages[0])
        self._for_any_batch: MLAKernel | None = None
        if int8_cache or shape.top_k:
            op = ops.INT8_MLA if int8_cache else ops.SPARSE_MLA
            self._for_any_batch = resolver.resolve(op, shape)
        else:
            self._decode = resolver.resolve(ops.MLA_DECODE, shape)
            self._prefill = resolver.resolve(ops.MLA_PREFILL, shape)
            self._expanded = resolver.resolve(EXPANDED_PREFILL, shape.expanded)

    def prepare(self, phase: Phase, part: Batch) -> _AttendPart:
        """Choose the kernel for one part of a step, and let it prepare."""
        if self._for_any_batch:
            return partial(_absorbed, self._for_any_batch(part))
        if phase is Phase.PREFILL_NO_CACHE:
            return partial(_expanded, self._expanded(PackedBatch.of(part.query_lens, causal=True)))
        kernel = self._decode if phase is Phase.DECODE else self._prefill
        return partial(_absorbed, kernel(part))

    def profile(self, batch: Batch) -> None:
        shape, num_tokens = self.shape, batch.num_tokens
        zeros = partial(torch.zeros, dtype=shape.dtype, device=self.device.torch_device)
        latents, rotated = shape.pages
        latent_scale = selected = None
        if self.int8_cache:
            latents = latents._replace(dtype=torch.int8)
            latent_scale = QuantParams(*zeros(2, 1, dtype=torch.float32) + 1)
        if shape.top_k:
            selected = zeros(num_tokens, shape.top_k, dtype=torch.int32) - 1
            selected[:, 0] = 0
        query = zeros(num_tokens, shape.num_heads, shape.nope_size + shape.rope_size)
        tokens = MLATokens(
            query=query[..., : shape.nope_size],
            query_rope=query[..., shape.nope_size :],
            latent=zeros(num_tokens, shape.rank),
            key_rope=zeros(num_tokens, 1, shape.rope_size),
            selected=selected,
        )
        up = zeros(shape.num_heads, shape.nope_size, shape.rank)
        cache = allocate_layer(self.device, (latents, rotated), num_blocks=1)
        weights = MLAWeights(up, up.mT, cache, scale=1.0, latent_scale=latent_scale)
        _profiled_step(self.device, batch).attend(self, tokens, weights)


class IndexerKernels:
    """Holds the kernels of one layer's indexer."""

    def __init__(self, resolver: Resolver, shape: IndexerShape) -> None:
        self.device = resolver.device
        self.key = self.shape = shape
        self.blocks = resolver.resolve(BLOCKS, shape.page)
        self._select = resolver.resolve(ops.SELECT_TOKENS, shape)

    def prepare(self, phase: Phase, part: Batch) -> Select:
        return self._select(part)

    def profile(self, batch: Batch) -> None:
        shape, num_tokens = self.shape, batch.num_tokens
        zeros = partial(torch.zeros, dtype=shape.dtype, device=self.device.torch_device)
        (keys,) = allocate_layer(self.device, (shape.page,), num_blocks=1)
        _profiled_step(self.device, batch).select(
            self,
            query=zeros(num_tokens, shape.num_heads, shape.head_size),
            weights=zeros(num_tokens, shape.num_heads),
            key=zeros(num_tokens, shape.head_size),
            keys=keys,
        )


class MLAMetadata:
    """Holds one step's numbers, and what each distinct layer's kernels have prepared from them."""

    def __init__(
        self, device: Device, batch: Batch, slots: np.ndarray, decode_query_len: int = 1
    ) -> None:
        self._device = device
        self._batch = batch
        self._slots = device.upload(slots, torch.int64)
        self._decode_query_len = decode_query_len
        self._parts: dict[object, list] = {}

    def attend(self, kernels: MLAKernels, tokens: MLATokens, weights: MLAWeights) -> Tensor:
        """Write one layer's new tokens to its cache, and attend."""
        parts = self._prepared(kernels.key, kernels.prepare)
        latent = tokens.latent
        if weights.latent_scale:
            latent = to_int8(latent, *weights.latent_scale)
        for blocks, rows in zip(weights.cache, (latent, tokens.key_rope), strict=True):
            self._device.write_slots(blocks, self._slots, rows.flatten(1))
        return _joined([attend(tokens.take(rows), weights) for rows, attend in parts])

    def select(
        self, kernels: IndexerKernels, query: Tensor, weights: Tensor, key: Tensor, keys: Tensor
    ) -> Tensor:
        """Write an indexer's new keys to its cache `keys`, and select what each token sees."""
        parts = self._prepared(kernels.key, kernels.prepare)
        self._device.write_slots(keys, self._slots, key)
        return _joined([select(query[rows], weights[rows], keys) for rows, select in parts])

    def _prepared(self, key: object, prepare: Callable[[Phase, Batch], T]) -> list[tuple[slice, T]]:
        if key not in self._parts:
            self._parts[key] = prepare_parts(self._batch, prepare, self._decode_query_len)
        return self._parts[key]


def _profiled_step(device: Device, batch: Batch) -> MLAMetadata:
    return MLAMetadata(device, batch, np.arange(batch.num_tokens) % batch.block_size)


def _absorbed(attend: AttendMLA, tokens: MLATokens, weights: MLAWeights) -> Tensor:
    """Project the query down to the latents, so that the context is never expanded."""
    inputs = MLAInputs(
        query=_by_head(tokens.query, weights.key_up),
        query_rope=tokens.query_rope,
        cache=weights.cache,
        scale=weights.scale,
        selected=tokens.selected,
        latent_scale=weights.latent_scale,
    )
    return _by_head(attend(inputs), weights.value_up)


def _expanded(attend: Attend, tokens: MLATokens, weights: MLAWeights) -> Tensor:
    """Expand the new tokens to full K and V, which takes fewer products if nothing is cached."""
    query = torch.cat((tokens.query, tokens.query_rope), -1)
    latents = tokens.latent[:, None].expand(-1, query.shape[1], -1)
    rotated = tokens.key_rope.expand_as(tokens.query_rope)
    key = torch.cat((_by_head(latents, weights.key_up.mT), rotated), -1)
    size = weights.value_up.shape[2]
    value = functional.pad(_by_head(latents, weights.value_up), (0, query.shape[2] - size))
    out = torch.empty_like(query)
    attend(AttentionInputs(query, key, value, out, cache=(), scale=weights.scale))
    return out[..., :size]


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(x.transpose(0, 1), weight).transpose(0, 1)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class MLAMetadataBuilder(MetadataBuilder):
    layer_kind = "a compressed cache"

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> MLAMetadata:
        batch = self.batch(common_attn_metadata)
        slots = self.slots(common_attn_metadata)
        return MLAMetadata(current_device(), batch, slots, self.decode_query_len)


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
