"""The Ascend A2 (910B) and A3, which take the same calls."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import Candidate
from ascend_overlay.devices.native.attention import matmul_softmax
from ascend_overlay.devices.native.fallback import with_native_fallback
from ascend_overlay.devices.npu import quantized
from ascend_overlay.devices.npu.ascend_a2.attention import attention_candidates
from ascend_overlay.devices.npu.ascend_a2.gdn import recurrent_candidates
from ascend_overlay.devices.npu.ascend_a2.mla import latent_candidates
from ascend_overlay.devices.npu.base import Npu
from ascend_overlay.devices.npu.layers import layer_candidates
from ascend_overlay.devices.npu.moe import expert_candidates
from ascend_overlay.devices.shapes import ModelShape, Page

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
        preferred = layer_candidates(shape) | attention_candidates(self, shape)
        preferred |= latent_candidates(self, shape) | recurrent_candidates(self, shape)
        preferred |= quantized.candidates_a2(shape.dtype)
        if shape.experts:
            preferred["experts"] = expert_candidates(shape.experts, Tensor.detach, cumulative=False)
        return with_native_fallback(preferred, self, shape, matmul_softmax, 2**21)

    def allocate_blocks(self, num_blocks: int, page: Page) -> Tensor:
        size = (num_blocks, page.block_size, page.num_kv_heads, page.head_size)
        return torch.zeros(size, dtype=page.dtype, device=self.torch_device)
