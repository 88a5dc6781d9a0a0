"""The Ascend 310P (Atlas 300I Duo and the other Atlas inference cards)."""

from collections.abc import Mapping, Sequence

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices import plain
from ascend_overlay.devices.kernels import Candidate, LinearKernel, ModelShape
from ascend_overlay.devices.npu import nz_blocks
from ascend_overlay.devices.npu.attention_310p import attention_candidates
from ascend_overlay.devices.npu.layers import layer_candidates
from ascend_overlay.devices.npu.runtime import NZ, TILE, Npu, to_nz
from ascend_overlay.devices.plain_attention import PlainAttention, matmul_softmax
from ascend_overlay.errors import OverlayError

# The limits of ATB's attention operators.
_MAX_HEADS = 256
_MAX_BLOCK_SIZE = 128
_MAX_ELEMENTS = 16384  # of block size times head size, and of heads times head size


def _nz_weight(weight: Tensor) -> Tensor:
    return weight if 1 in weight.shape else to_nz(weight)  # NZ takes no side of 1


class Ascend310P(Npu):
    name = "Ascend 310P"
    chip = "310p"
    dtypes = auto_dtypes = (torch.float16,)
    has_all_collectives = False

    def default_block_size(self, head_size: int) -> int:
        # The two sizes that vllm-ascend runs on cards.
        return 128 if 128 * head_size <= _MAX_ELEMENTS else 64

    def block_sizes(self, head_size: int) -> Sequence[int]:
        return range(TILE, min(_MAX_BLOCK_SIZE, _MAX_ELEMENTS // head_size) + 1, TILE)

    def check_shape(self, shape: ModelShape) -> None:
        super().check_shape(shape)
        if shape.num_heads > (most := min(_MAX_HEADS, _MAX_ELEMENTS // shape.head_size)):
            raise OverlayError(
                f"The model has {shape.num_heads} attention heads of size {shape.head_size}, and "
                f"one {self.name} takes {most}. Raise --tensor-parallel-size."
            )

    def open(self, index: int) -> None:
        super().open(index)
        torch_npu.npu.config.allow_internal_format = True

    def candidates(self, shape: ModelShape) -> Mapping[str, Sequence[Candidate]]:
        # Torch's fused attention has no kernel on this chip.
        fallback = PlainAttention(self, shape, matmul_softmax, 2**19)
        preferred = layer_candidates(shape) | attention_candidates(self)
        preferred["linear"] = [Candidate("nz_matmul", LinearKernel(_nz_weight, functional.linear))]
        return plain.after(preferred, self, fallback)

    def allocate_blocks(self, num_blocks: int, shape: ModelShape) -> Tensor:
        # Born NZ, since a cast would hold the cache twice. Zeroed, since a kernel may load a whole
        # block and mask the rest, which a leftover NaN survives.
        size = (num_blocks, shape.num_kv_heads * shape.head_size // TILE, shape.block_size, TILE)
        return torch_npu.empty_with_format(
            size=size, dtype=shape.dtype, device=self.torch_device, acl_format=NZ
        ).zero_()

    def read_blocks(self, blocks: Tensor, ids: Sequence[int]) -> Tensor:
        return nz_blocks.read(blocks, ids)

    def write_blocks(self, blocks: Tensor, ids: Sequence[int], data: Tensor) -> None:
        nz_blocks.write(blocks, ids, data)

    def zero_blocks(self, blocks: Tensor, ids: Sequence[int]) -> None:
        nz_blocks.zero(blocks, ids)

    # Indexing converts the whole NZ tensor, so these two serve only checks and fallbacks.

    def read_slots(self, blocks: Tensor, slots: Tensor) -> Tensor:
        block_size = blocks.shape[2]
        return blocks[slots // block_size, :, slots % block_size].flatten(1)

    def write_slots(self, blocks: Tensor, slots: Tensor, rows: Tensor) -> None:
        block_size = blocks.shape[2]
        blocks[slots // block_size, :, slots % block_size] = rows.unflatten(1, (-1, TILE))
