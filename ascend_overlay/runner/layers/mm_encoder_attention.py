"""Runs a vision encoder's attention on the device's kernels."""

import numpy as np
import torch
from torch import Tensor, nn
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention

from ascend_overlay.devices.kernels import AttentionInputs
from ascend_overlay.devices.op import KernelUser, Resolver
from ascend_overlay.devices.ops.attention import BIDIRECTIONAL
from ascend_overlay.devices.shapes import AttentionShape
from ascend_overlay.runner.attention.paged_metadata import EncoderMetadata
from ascend_overlay.runner.layers.model_kernels import once_per_forward_pass


class DeviceEncoderAttention(MMEncoderAttention, KernelUser):
    @classmethod
    def maybe_recompute_cu_seqlens(
        cls, attn_backend: object, cu_seqlens: np.ndarray, *args: object, **kwargs: object
    ) -> Tensor:
        """Keep the lengths on the host, where every kernel wants them."""
        return torch.from_numpy(cu_seqlens)

    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        shape = AttentionShape(self.dtype, self.num_heads, self.num_kv_heads, self.head_size)
        self._kernel = resolver.resolve(BIDIRECTIONAL, shape)

    def forward_oot(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cu_seqlens: Tensor | None = None,
        max_seqlen: Tensor | None = None,
        sequence_lengths: Tensor | None = None,
    ) -> Tensor:
        num_images, length = query.shape[:2]
        if key.shape[1] != length:  # a resampler's own queries, which no kernel of ours takes
            return self.forward_native(query, key, value, cu_seqlens, max_seqlen, sequence_lengths)
        all_lengths = [length] * num_images if cu_seqlens is None else _lengths(cu_seqlens)
        lengths = tuple(filter(None, all_lengths))
        # An encoder's layers attend within windows, or within whole images.
        metadata = once_per_forward_pass(lengths, lambda: EncoderMetadata(np.array(lengths)))
        by_head = (x.reshape(num_images * length, -1, self.head_size) for x in (query, key, value))
        queries, keys, values = by_head
        out = queries.new_empty(queries.shape)
        inputs = AttentionInputs(queries, keys, values, out, cache=(), scale=self.scale)
        metadata.run(self._kernel, inputs)
        return out.view(query.shape)


def _lengths(cu_seqlens: Tensor) -> list[int]:
    """Read the lengths once for all layers, as some encoders put them on the card."""

    def read() -> tuple[list[int], Tensor]:
        return cu_seqlens.cpu().diff().tolist(), cu_seqlens  # so that no other tensor gets its id

    return once_per_forward_pass((_lengths, id(cu_seqlens)), read)[0]
