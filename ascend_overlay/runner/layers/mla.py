"""DeepSeek's MLA layer on the device's kernels. vLLM's own inner layer only holds the cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.v1.attention.backend import AttentionImplBase, CommonAttentionMetadata

from ascend_overlay.devices.kernels import QuantParams
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import IndexerShape, MLAShape
from ascend_overlay.runner.attention.base import MetadataBuilder, OverlayBackend, get_attn_metadata
from ascend_overlay.runner.attention.connector_hooks import kv_connector_layer_hooks
from ascend_overlay.runner.attention.mla import MLAMetadata, MLATokens, MLAWeights


class MLAMetadataBuilder(MetadataBuilder):
    def build(
        self, common_prefix_len: int, host: CommonAttentionMetadata, fast_build: bool = False
    ) -> MLAMetadata:
        return MLAMetadata(current_device(), self.batch(host), self.slots(host))


class NoopMLAImpl(AttentionImplBase):
    """vLLM's inner layer builds an implementation and a prefill backend. Neither is ever called."""

    is_sparse = True  # it takes either kind of layer

    def __init__(self, **sizes: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "none"


class MLABackend(OverlayBackend):
    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[NoopMLAImpl]:
        return NoopMLAImpl

    @staticmethod
    def get_builder_cls() -> type[MLAMetadataBuilder]:
        return MLAMetadataBuilder


class DeviceMLAWrapper(MultiHeadLatentAttentionWrapper):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rotations: Sequence[Tensor] = ()  # of the indexer's query and key
        self._latent_range: QuantParams | None = None
        if self.indexer is not None:
            from ascend_overlay.runner.layers.indexer_cache import give_float_cache

            give_float_cache(self.indexer)

    def keep_in_int8(self, layer: Any, ranges: Sequence[QuantParams]) -> None:
        self.mla_attn.kv_cache_dtype, (self._latent_range,) = "int8", ranges

    def kernel_shapes(self) -> dict[str, Any]:
        shapes: dict[str, Any] = {"latent": MLAShape(self.kv_lora_rank, self.qk_rope_head_dim)}
        if self._latent_range:
            shapes["int8_cache"] = True
        if indexer := self.indexer:
            shapes["indexer"] = IndexerShape(indexer.n_head, indexer.head_dim, indexer.topk_tokens)
        return shapes

    def forward(
        self, positions: Tensor, hidden_states: Tensor, scaling: Tensor | None = None
    ) -> Tensor:
        kept = [self.kv_lora_rank, self.qk_rope_head_dim]
        if self.q_lora_rank is None:
            query_latent, query = None, self.q_proj(hidden_states)[0]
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
        if (step := get_attn_metadata(inner.layer_name)) is None:
            out = query.new_zeros((*query.shape[:2], self.v_head_dim))
        else:
            selected = (
                self._select(positions, hidden_states, query_latent) if self.is_sparse else None
            )
            tokens = MLATokens(query, query_rope, latent, key_rope, selected)
            own = inner.W_UK_T, inner.W_UV, inner.kv_cache, inner.scale, self._latent_range
            with kv_connector_layer_hooks([inner.layer_name]):
                out = step.attend(tokens, MLAWeights(*own))
        return self.o_proj(out.flatten(1))[0]

    def _select(self, positions: Tensor, hidden_states: Tensor, query_latent: Any) -> Tensor:
        """The scores' constant factors are left out: they change no ranking."""
        indexer, size = self.indexer, self.qk_rope_head_dim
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
        with kv_connector_layer_hooks([cache.prefix]):
            return get_attn_metadata(cache.prefix).select(
                query, weights, key[:, 0], cache.kv_cache[0]
            )
