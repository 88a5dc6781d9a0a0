"""The attention backend that vLLM's layers call."""

from typing import Any, ClassVar

import numpy as np
import torch
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.kernels import AttentionInputs
from ascend_overlay.devices.selection import current_device
from ascend_overlay.errors import OverlayError
from ascend_overlay.kv_cache.layer_cache import LayerCache
from ascend_overlay.runner.attention_step import AttentionStep


class OverlayAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = list(current_device().dtypes)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # the one name that vLLM's list of backends leaves to others

    @staticmethod
    def get_impl_cls() -> type["OverlayAttention"]:
        return OverlayAttention

    @staticmethod
    def get_builder_cls() -> type["StepBuilder"]:
        return StepBuilder


class StepBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AttentionStep:
        host = common_attn_metadata
        batch = Batch(
            query_lens=np.diff(host.query_start_loc.numpy()),
            context_lens=host.seq_lens.numpy(),
            block_table=host.block_table_tensor.numpy(),
            block_size=self.kv_cache_spec.block_size,
        )
        # A dummy run marks its slots -1. They go to block 0, which vLLM gives to no request.
        return AttentionStep(current_device(), batch, host.slot_mapping.numpy().clip(min=0))


class OverlayAttention(AttentionImpl):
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
        **others: Any,
    ) -> None:
        features = others | {
            "ALiBi": alibi_slopes,
            "a sliding window": sliding_window,
            "a soft cap": logits_soft_cap,
            "a shared cache": kv_sharing_target_layer_name,
            f"{attn_type} attention": attn_type != AttentionType.DECODER or None,
        }
        if used := [name for name, value in features.items() if value is not None]:
            raise OverlayError(
                f"The model's attention uses {', '.join(used)}, which is not supported yet. "
                "Serve a model with plain causal attention."
            )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: LayerCache,
        attn_metadata: AttentionStep | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM's profile run, before there is a cache
            return output.zero_()
        attn_metadata.run(AttentionInputs(query, key, value, output, kv_cache, self.scale))
        return output
