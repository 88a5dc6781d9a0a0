"""Describes the Ascend 310P (Atlas 300I Duo and the other Atlas inference cards)."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import GraphCapturer
from ascend_overlay.devices.kernels import BlockKernel, QuantWeight
from ascend_overlay.devices.npu import graphs, layers, quantized
from ascend_overlay.devices.npu.ascend_310p import attention, matmul, moe, nz_blocks
from ascend_overlay.devices.npu.base import NZ, TILE, Npu
from ascend_overlay.devices.shapes import AttentionShape, Page
from ascend_overlay.errors import OverlayError

# The limits of ATB's attention operators.
_MAX_HEADS = 256
_MAX_BLOCK_SIZE = 128
_MAX_ELEMENTS = 16384  # of block size times head size, and of heads times head size
_MAX_BLOCK_TABLE_COLUMNS = 5119  # no host code checks it: a longer row overruns a buffer
_MAX_CACHE_TENSOR_BYTES = 8 * 2**30  # splitfuse's offsets into K and V have 32 bits


class Ascend310P(Npu):
    name = "Ascend 310P"
    chip = "310p"
    dtypes = auto_dtypes = (torch.float16,)
    has_latent_cache = has_int8_cache = has_all_collectives = has_expert_parallelism = False
    decodes_compressed_weights = widens_int4 = tiles_blocks = True
    replays_graphs = saturates = True
    # vllm-ascend leaves half of the cache's room to this chip's operators.
    workspace_share, reserves_within_utilization = 0.1, True
    max_collective_graphs = 2  # as vllm-ascend found on cards
    max_cache_tensor_bytes = _MAX_CACHE_TENSOR_BYTES
    max_attention_scores = 2**19
    candidate_tables = (
        layers.CANDIDATES,
        quantized.CANDIDATES,
        matmul.CANDIDATES,
        moe.CANDIDATES,
        nz_blocks.CANDIDATES,
        attention.CANDIDATES,
    )

    def default_block_size(self, head_size: int) -> int:
        # The two sizes that vllm-ascend runs on cards.
        return 128 if 128 * head_size <= _MAX_ELEMENTS else 64

    def block_sizes(self, head_size: int) -> range:
        return range(TILE, min(_MAX_BLOCK_SIZE, _MAX_ELEMENTS // head_size) + 1, TILE)

    def check_attention(self, shape: AttentionShape) -> None:
        super().check_attention(shape)
        most = min(_MAX_HEADS, _MAX_ELEMENTS // shape.head_size)
        if shape.num_heads > most:
            raise OverlayError(
                f"The model has {shape.num_heads} attention heads of size {shape.head_size}, and "
                f"one {self.name} takes {most}. Raise --tensor-parallel-size."
            )

    def max_context_len(self, shape: AttentionShape) -> int | None:
        # vLLM gives block 0 to no request.
        in_cache = _MAX_CACHE_TENSOR_BYTES // shape.page.nbytes - 1
        return min(_MAX_BLOCK_TABLE_COLUMNS, in_cache) * shape.block_size

    def open(self, index: int) -> None:
        super().open(index)
        torch_npu.npu.config.allow_internal_format = True

    def allocate_blocks(self, num_blocks: int, page: Page) -> Tensor:
        # Born NZ, since a cast would hold the cache twice. Zeroed, since a kernel may load a whole
        # block and mask the rest, which a leftover NaN survives.
        size = (num_blocks, page.num_kv_heads * page.head_size // TILE, page.block_size, TILE)
        return torch_npu.empty_with_format(
            size=size, dtype=page.dtype, device=self.torch_device, acl_format=NZ
        ).zero_()

    def compressed_linear(self, weight: QuantWeight, index: Tensor) -> Callable[[Tensor], Tensor]:
        return matmul.compressed_linear(weight, index, self.torch_device)

    def graph_capturer(self) -> GraphCapturer:
        return partial(graphs.capture, torch_npu.npu.graph_pool_handle())

    def slot_reader(
        self, kernel: BlockKernel, slots: np.ndarray, block_size: int
    ) -> Callable[[Tensor], Tensor]:
        ids, index = self._among_own_blocks(slots, block_size)
        return lambda blocks: self.read_slots(kernel.read(blocks, ids), index)

    def gather_blocks(self, blocks: Tensor, ids: Tensor) -> Tensor:
        return nz_blocks.plain_alias(blocks).index_select(0, ids).transpose(1, 2).contiguous()

    def write_cache_natively(
        self,
        kernel: BlockKernel,
        key: Tensor,
        value: Tensor,
        cache: Sequence[Tensor],
        slots: Tensor,
    ) -> None:
        ids, index = self._among_own_blocks(slots.cpu().numpy(), cache[0].shape[2])
        for blocks, rows in zip(cache, (key, value), strict=True):
            touched = kernel.read(blocks, ids)
            self.write_slots(touched, index, rows.flatten(1))
            kernel.write(blocks, ids, touched)

    def _among_own_blocks(self, slots: np.ndarray, block_size: int) -> tuple[list[int], Tensor]:
        """Return the blocks that hold `slots`, and where those slots are in a copy of just them."""
        ids, places = np.unique(slots // block_size, return_inverse=True)
        return ids.tolist(), self.upload(places * block_size + slots % block_size, torch.int64)

    # Indexing converts all of an NZ tensor, so these two are for trials and plain copies.

    def read_slots(self, blocks: Tensor, slots: Tensor) -> Tensor:
        block_size = blocks.shape[2]
        return blocks[slots // block_size, :, slots % block_size].flatten(1)

    def write_slots(self, blocks: Tensor, slots: Tensor, rows: Tensor) -> None:
        block_size = blocks.shape[2]
        blocks[slots // block_size, :, slots % block_size] = rows.unflatten(1, (-1, TILE))
