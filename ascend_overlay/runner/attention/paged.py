"""The attention backend that vLLM's layers call."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionImpl, AttentionType, CommonAttentionMetadata

from ascend_overlay.devices.kernels import AttentionInputs, QuantParams
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import EncoderShape
from ascend_overlay.errors import OverlayError
from ascend_overlay.kv_cache.allocation import LayerCache
from ascend_overlay.runner.attention.base import MetadataBuilder, OverlayBackend
from ascend_overlay.runner.attention.paged_metadata import AttentionMetadata, EncoderMetadata

_TYPES = (AttentionType.DECODER, AttentionType.ENCODER_ONLY)


class OverlayAttentionBackend(OverlayBackend):
    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in _TYPES

    @staticmethod
    def get_impl_cls() -> type["OverlayAttention"]:
        return OverlayAttention

    @staticmethod
    def get_builder_cls() -> type["PagedMetadataBuilder"]:
        return PagedMetadataBuilder


class PagedMetadataBuilder(MetadataBuilder):
    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> AttentionMetadata | EncoderMetadata:
        host = common_attn_metadata
        if not host.causal:
            return EncoderMetadata(current_device(), self.batch(host).query_lens)
        return AttentionMetadata(current_device(), self.batch(host), self.slots(host))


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
        self._is_causal, self._window = attn_type == AttentionType.DECODER, sliding_window
        features = others | {
            "ALiBi": alibi_slopes,
            "a window in both directions": None if self._is_causal else sliding_window,
            "a soft cap": logits_soft_cap,
            "a shared cache": kv_sharing_target_layer_name,
            f"{attn_type} attention": attn_type not in _TYPES or None,
        }
        if used := [name for name, value in features.items() if value is not None]:
            raise OverlayError(
                f"The model's attention uses {', '.join(used)}, which is not supported yet. "
                "Serve another model."
            )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self._ranges: Sequence[QuantParams] = ()

    def keep_in_int8(self, layer: Any, ranges: Sequence[QuantParams]) -> None:
        layer.kv_cache_torch_dtype, self._ranges = torch.int8, ranges

    def kernel_shapes(self) -> dict[str, Any]:
        if not self._is_causal:
            return {"encoder": EncoderShape(self.num_heads, self.head_size)}
        sizes = {name: getattr(self, name) for name in ("num_heads", "num_kv_heads", "head_size")}
        kinds = {"paged": True, "window": self._window, "int8_cache": bool(self._ranges)}
        return sizes | {kind: value for kind, value in kinds.items() if value}

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: LayerCache,
        attn_metadata: Any,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # vLLM's profile run, before there is a cache
            return output.zero_()
        inputs = AttentionInputs(query, key, value, output, kv_cache, self.scale, self._ranges)
        if self._is_causal:
            attn_metadata.run(inputs, self._window)
        else:
            attn_metadata.run(inputs)
        return output
