"""Runs M-RoPE on the running model's kernel. vLLM dispatches it by class, not as an operator."""

from torch import Tensor
from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

from ascend_overlay.devices.kernels import Pair
from ascend_overlay.runner.layers.ir_ops import count_heads, rotate_by_shape, serves_rope
from ascend_overlay.runner.layers.model_kernels import rope_shape


class DeviceMRotaryEmbedding(MRotaryEmbedding):
    def forward_oot(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Pair:
        assert key is not None
        shape = rope_shape(self, count_heads(query, key, self.head_size))
        if not serves_rope(shape, self.cos_sin_cache):
            return self.forward_native(positions, query, key, offsets)
        return rotate_by_shape(shape, positions, query, key, self.cos_sin_cache)
