"""Runs DeepSeek's MLA layer on the device's kernels. vLLM's inner layer only holds the cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper

from ascend_overlay.devices.kernels import Pair, QuantParams
from ascend_overlay.devices.mla import (
    Angles,
    Destination,
    Norm,
    PrologKernel,
    PrologShape,
    PrologWeights,
)
from ascend_overlay.devices.native.mla_preprocess import write_normed
from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops.mla_preprocess import MLA_PROLOG
from ascend_overlay.devices.shapes import IndexerShape, MLAShape
from ascend_overlay.runner.attention.base import get_attn_metadata, kv_connector_layer_hooks
from ascend_overlay.runner.attention.mla import MLAMetadata
from ascend_overlay.runner.attention.mla_kernels import (
    IndexerKernels,
    MLAKernels,
    MLATokens,
    MLAWeights,
)
from ascend_overlay.runner.layers import mla_weights
from ascend_overlay.runner.layers.model_kernels import once_per_forward_pass


class DeviceMLAWrapper(MultiHeadLatentAttentionWrapper, KernelUser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rotations: Sequence[Tensor] = ()  # of the indexer's query and key, set by a loader
        self._latent_scale: QuantParams | None = None
        self._prolog: tuple[PrologKernel, PrologWeights] | None = None
        config = get_current_vllm_config()
        self._has_adapters = config.lora_config is not None
        self._shape = MLAShape(
            dtype=config.model_config.dtype,
            num_heads=self.num_heads,
            rank=self.kv_lora_rank,
            rope_size=self.qk_rope_head_dim,
            nope_size=self.qk_nope_head_dim,
            block_size=config.cache_config.block_size,
            top_k=self._top_k(config),
            value_size=self.v_head_dim,
        )

    def _top_k(self, config: VllmConfig) -> int:
        if self.indexer is not None:
            return self.indexer.topk_tokens
        return config.model_config.hf_text_config.index_topk if self.is_sparse else 0

    def cache_holders(self) -> list[nn.Module]:
        """Return vLLM's inner layers whose caches this layer reads and writes."""
        return [self.mla_attn, *([self.indexer.k_cache] if self.indexer else [])]

    def use_int8_cache(self, latent_scale: QuantParams) -> None:
        """Keep the latents in int8, with this scale."""
        self.mla_attn.kv_cache_dtype = "int8"
        self._latent_scale = latent_scale
        self._shape = self._shape._replace(int8_cache=True)

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        shape = self._shape
        self._kernels = self.mla_attn.impl.kernels = MLAKernels(resolver, shape)
        # A card would copy strided matrices in every step.
        self._up = mla_weights.take_up_projections(self.mla_attn, not resolver.device.is_host)
        # For the kernels that norm the latents and write them, which take no int8 cache.
        self._kv_norm = None if shape.int8_cache else _plain_norm(self.kv_a_layernorm)
        if self.q_lora_rank is not None and not self._has_adapters:  # which a prolog would skip
            self._bind_prolog(resolver)
        if indexer := self.indexer:
            indexer_shape = IndexerShape(
                dtype=shape.dtype,
                num_heads=indexer.n_head,
                head_size=indexer.head_dim,
                top_k=shape.top_k,
                block_size=shape.block_size,
            )
            indexer.k_cache.impl.kernels = IndexerKernels(resolver, indexer_shape)

    def _bind_prolog(self, resolver: Resolver) -> None:
        """Give the matrices before attention to a prolog, if the device has one for them."""
        down, up = map(mla_weights.plain_matrix, (self.fused_qkv_a_proj, self.q_b_proj))
        query_norm = _plain_norm(self.q_a_layernorm)
        if not (down and up and query_norm and self._kv_norm):
            return
        int8 = down.weight.dtype == torch.int8
        shape = PrologShape(self._shape, down.weight.shape[1], self.q_lora_rank, int8)
        if up.weight.dtype != down.weight.dtype or not resolver.device.uses(MLA_PROLOG, shape):
            return
        kernel = resolver.resolve(MLA_PROLOG, shape)
        rows = [self.q_lora_rank, self.kv_lora_rank + self.qk_rope_head_dim]
        query_down, kv_down = mla_weights.take_for_prolog(self.fused_qkv_a_proj, kernel, rows)
        (query_up,) = mla_weights.take_for_prolog(self.q_b_proj, kernel, [len(up.weight)])
        weights = query_down, query_up, kv_down, self._up.key, query_norm, self._kv_norm
        self._prolog = kernel, PrologWeights(*weights)

    def forward(
        self, positions: Tensor, hidden_states: Tensor, scaling: Tensor | None = None
    ) -> Tensor:
        inner, kernels = self.mla_attn, self._kernels
        if (metadata := get_attn_metadata(inner.layer_name, MLAMetadata)) is None:
            query, *_ = self._project(hidden_states)  # for the memory that it takes
            return self.o_proj(query.new_zeros(len(query), self.num_heads * self.v_head_dim))[0]

        step, cache = metadata.step, kernels.order.view(inner.kv_cache)
        to = Destination(cache, step.slots, self._angles(positions))
        with kv_connector_layer_hooks([inner.layer_name]):
            if self._prolog and step.only_decodes and scaling is None:
                prolog, weights = self._prolog
                query, query_rope, query_latent = prolog.apply(hidden_states, weights, to)
                tokens = MLATokens(query, query_rope, keys=None)
            else:
                query, kv, query_latent = self._project(hidden_states)
                if scaling is not None:
                    query = query.mul_(scaling)
                query, query_rope = query.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
                tokens = MLATokens(
                    query, kernels.rotate(query_rope, to.angles), self._write(kv, to)
                )
            if self.is_sparse:
                # A layer with `skip_topk` sees the tokens that the last indexer before it chose.
                latest: dict[str, Tensor] = once_per_forward_pass(IndexerKernels, dict)
                if not self.skip_topk:
                    latest["selected"] = self._select(positions, hidden_states, query_latent)
                tokens = tokens._replace(selected=latest["selected"])
            kept = MLAWeights(self._up, cache, inner.scale, self._latent_scale)
            out = step.attend(kernels, tokens, kept)
        return self.o_proj(out.flatten(1))[0]

    def _project(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the query by head, the key as it is projected, and the query's latent."""
        if self.q_lora_rank is None:
            query_latent = None
            query, kv = self.q_proj(hidden_states)[0], self.kv_a_proj_with_mqa(hidden_states)[0]
        else:
            sizes = [self.q_lora_rank, self.kv_lora_rank + self.qk_rope_head_dim]
            query_latent, kv = self.fused_qkv_a_proj(hidden_states)[0].split(sizes, -1)
            query_latent = self.q_a_layernorm(query_latent)
            query = self.q_b_proj(query_latent)[0]
        return query.unflatten(1, (self.num_heads, -1)), kv, query_latent

    def _angles(self, positions: Tensor) -> Angles:
        table = self.rotary_emb.cos_sin_cache

        def look_up() -> tuple[Angles, Tensor]:
            halves = table.index_select(0, positions).to(self._shape.dtype).chunk(2, -1)
            # With the positions, so that no other tensor gets their id.
            return Angles(*(torch.cat((x, x), -1) for x in halves)), positions

        return once_per_forward_pass((Angles, id(positions), id(table)), look_up)[0]

    def _write(self, kv: Tensor, to: Destination) -> Pair:
        if self._kv_norm:
            return self._kernels.write(kv, self._kv_norm, to)
        latent, key_rope = kv.split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        latent = self.kv_a_layernorm(latent)
        return write_normed(self._kernels.rotate, latent, key_rope, to, self._latent_scale)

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
            (keys,) = cache.kv_cache
            return metadata.step.select(cache.impl.kernels, query, weights, key[:, 0], keys)


def _plain_norm(norm: RMSNorm) -> Norm | None:
    """Return a norm's weights, unless a hook must see its result: one adds ModelSlim's bias."""
    return None if norm._forward_hooks else Norm(norm.weight.data, norm.variance_epsilon)
