"""Runs DeepSeek's MLA layer on the device's kernels. vLLM's inner layer only holds the cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

from ascend_overlay.devices.kernels import QuantParams
from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.shapes import IndexerShape, MLAShape
from ascend_overlay.runner.attention.base import get_attn_metadata, kv_connector_layer_hooks
from ascend_overlay.runner.attention.mla import (
    IndexerKernels,
    MLAKernels,
    MLAMetadata,
    MLATokens,
    MLAWeights,
)


class DeviceMLAWrapper(MultiHeadLatentAttentionWrapper, KernelUser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rotations: Sequence[Tensor] = ()  # of the indexer's query and key, set by a loader
        self._latent_scale: QuantParams | None = None
        config = get_current_vllm_config()
        self._shape = MLAShape(
            dtype=config.model_config.dtype,
            num_heads=self.num_heads,
            rank=self.kv_lora_rank,
            rope_size=self.qk_rope_head_dim,
            nope_size=self.qk_nope_head_dim,
            block_size=config.cache_config.block_size,
            top_k=0 if self.indexer is None else self.indexer.topk_tokens,
        )
        if self.indexer is not None:
            from ascend_overlay.runner.layers.indexer_cache import give_float_cache

            give_float_cache(self.indexer)

    def use_int8_cache(self, latent_scale: QuantParams) -> None:
        """Keep the latents in int8, with this scale."""
        self.mla_attn.kv_cache_dtype = "int8"
        self._latent_scale = latent_scale

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        shape = self._shape
        self.mla_attn.impl.kernels = MLAKernels(resolver, shape, bool(self._latent_scale))
        if indexer := self.indexer:
            indexer_shape = IndexerShape(
                dtype=shape.dtype,
                num_heads=indexer.n_head,
                head_size=indexer.head_dim,
                top_k=shape.top_k,
                block_size=shape.block_size,
            )
            indexer.k_cache.impl.kernels = IndexerKernels(resolver, indexer_shape)

    def forward(
        self, positions: Tensor, hidden_states: Tensor, scaling: Tensor | None = None
    ) -> Tensor:
        kept = [self.kv_lora_rank, self.qk_rope_head_dim]
        if self.q_lora_rank is None:
            query_latent = None
            query = self.q_proj(hidden_states)[0]
            latent, key_rope = self.kv_a_proj_with_mqa(hidden_states)[0].split(kept, -1)
        else:
            projected = self.fused_qkv_a_proj(hidden_states)[0]
            query_latent, latent, key_rope = projected.split([self.q_lora_rank, *kept], -1)
            query_latent = self.q_a_layernorm(query_latent)
            query = self.q_b_proj(query_latent)[0]
        query = query.unflatten(1, (self.num_heads, -1))
        if scaling is not None:
            query = query * scaling
        query, query_rope = query.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        query_rope, key_rope = self.rotary_emb(positions, query_rope, key_rope[:, None])
        latent = self.kv_a_layernorm(latent)

        inner = self.mla_attn
        if (metadata := get_attn_metadata(inner.layer_name, MLAMetadata)) is None:
            out = query.new_zeros((*query.shape[:2], self.v_head_dim))
        else:
            selected = (
                self._select(positions, hidden_states, query_latent) if self.is_sparse else None
            )
            tokens = MLATokens(query, query_rope, latent, key_rope, selected)
            weights = MLAWeights(
                key_up=inner.W_UK_T,
                value_up=inner.W_UV,
                cache=inner.kv_cache,
                scale=inner.scale,
                latent_scale=self._latent_scale,
            )
            with kv_connector_layer_hooks([inner.layer_name]):
                out = metadata.attend(inner.impl.kernels, tokens, weights)
        return self.o_proj(out.flatten(1))[0]

    def _select(
        self, positions: Tensor, hidden_states: Tensor, query_latent: Tensor | None
    ) -> Tensor:
        """Run the indexer. The scores' constant factors are left out, as they change no ranking."""
        indexer = self.indexer
        size = self.qk_rope_head_dim
        query = indexer.wq_b(query_latent)[0].unflatten(1, (indexer.n_head, -1))
        projected = indexer.wk_weights_proj(hidden_states)[0]
        key, weights = projected.split([indexer.head_dim, indexer.n_head], -1)
        key = indexer.k_norm(key)[:, None]
        turned = self.indexer_rope_emb(
            positions, query[..., :size].clone(), key[..., :size].clone()
        )
        query, key = (
            torch.cat((first, whole[..., size:]), -1)
            for first, whole in zip(turned, (query, key), strict=True)
        )
        if self.rotations:
            query, key = query @ self.rotations[0], key @ self.rotations[1]
        cache = indexer.k_cache
        metadata = get_attn_metadata(cache.prefix, MLAMetadata)
        assert metadata is not None
        with kv_connector_layer_hooks([cache.prefix]):
            return metadata.select(cache.impl.kernels, query, weights, key[:, 0], cache.kv_cache[0])
