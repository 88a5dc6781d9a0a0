"""A vision encoder's attention on the device's kernels."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

from ascend_overlay.devices.kernels import AttentionInputs
from ascend_overlay.devices.selection import current_device
from ascend_overlay.devices.shapes import EncoderShape
from ascend_overlay.runner.attention.paged_metadata import EncoderMetadata


class DeviceEncoderAttention(MMEncoderAttention):
    @classmethod
    def maybe_recompute_cu_seqlens(
        cls, attn_backend: Any, cu_seqlens: np.ndarray, *args: Any, **kwargs: Any
    ) -> Tensor:
        """They stay on the host, where every kernel wants them."""
        return torch.from_numpy(cu_seqlens)

    def kernel_shapes(self) -> dict[str, Any]:
        return {"encoder": EncoderShape(self.num_heads, self.head_size)}

    def forward_oot(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Tensor | None = None,
        sequence_lengths: Tensor | None = None,
    ) -> Tensor:
        images, length = query.shape[:2]
        lengths = [length] * images if cu_seqlens is None else cu_seqlens.diff().tolist()
        by_head = (x.reshape(images * length, -1, self.head_size) for x in (query, key, value))
        queries, keys, values = by_head
        out = queries.new_empty(queries.shape)
        step = _step(tuple(filter(None, lengths)))
        step.run(AttentionInputs(queries, keys, values, out, (), self.scale))
        return out.view(query.shape)


@lru_cache(maxsize=2)  # an encoder's layers attend within windows, or within whole images
def _step(lengths: tuple[int, ...]) -> EncoderMetadata:
    return EncoderMetadata(current_device(), np.array(lengths))
