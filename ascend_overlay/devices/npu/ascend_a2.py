"""The Ascend A2 (910B) and A3, which take the same calls."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ascend_overlay.devices import plain
from ascend_overlay.devices.kernels import Candidate, ModelShape
from ascend_overlay.devices.npu.attention_a2 import attention_candidates
from ascend_overlay.devices.npu.layers import layer_candidates
from ascend_overlay.devices.npu.runtime import Npu
from ascend_overlay.devices.plain_attention import PlainAttention, matmul_softmax

_BLOCK_SIZE = 128  # the one size on which Huawei's documents and vllm-ascend agree


class AscendA2(Npu):
    name = "Ascend A2/A3"
    chip = "a2"
    dtypes = auto_dtypes = (torch.bfloat16, torch.float16)

    def default_block_size(self, head_size: int) -> int:
        return _BLOCK_SIZE

    def block_sizes(self, head_size: int) -> Sequence[int]:
        return (_BLOCK_SIZE,)

    def candidates(self, shape: ModelShape) -> Mapping[str, Sequence[Candidate]]:
        fallback = PlainAttention(self, shape, matmul_softmax, 2**21)
        preferred = layer_candidates(shape) | attention_candidates(self, shape)
        return plain.after(preferred, self, fallback)

    def allocate_blocks(self, num_blocks: int, shape: ModelShape) -> Tensor:
        size = (num_blocks, shape.block_size, shape.num_kv_heads, shape.head_size)
        return torch.zeros(size, dtype=shape.dtype, device=self.torch_device)
