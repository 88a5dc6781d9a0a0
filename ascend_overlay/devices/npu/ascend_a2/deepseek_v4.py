"""Offers the A2's and A3's operators for DeepSeek-V4."""

from functools import partial

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.native.partial_attention import AttendPartly, Partial, PartialKernel
from ascend_overlay.devices.npu.ascend_a2.graph_tasks import FusedAttention
from ascend_overlay.devices.npu.base import TILE
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.deepseek_v4 import (
    COMPRESSED_DECODE,
    ROTATE_PAIRS,
    Angles,
    RotatePairs,
)
from ascend_overlay.devices.shapes import AttentionShape, RowShape

CANDIDATES = CandidateTable()
_MAX_HEADS = 64  # that share a KV head
_MAX_SIZE = 512  # of a head, and of a block


@CANDIDATES.offer(COMPRESSED_DECODE)
def _offer_decode(device: Device, shape: AttentionShape) -> list[Candidate[PartialKernel]]:
    sizes = shape.head_size, shape.block_size
    if shape.num_heads > _MAX_HEADS or any(x % TILE or x > _MAX_SIZE for x in sizes):
        return []
    return [Candidate("npu_fused_infer_attention_score", partial(_decode, device))]


@CANDIDATES.offer(ROTATE_PAIRS)
def _offer_rotate(device: Device, shape: RowShape) -> list[Candidate[RotatePairs]]:
    return [Candidate("npu_rotary_mul", _rotate)]


def _decode(device: Device, batch: Batch) -> AttendPartly:
    """Attend as with one KV head. The operator's MLA mode would give no log-sum-exp."""
    table = device.block_table_of(batch)
    fused = FusedAttention(batch)

    def attend(query: Tensor, blocks: Tensor) -> Partial:
        num_tokens, num_heads, size = query.shape
        query, rows = query.contiguous()[:, None], blocks.flatten(2)
        out = torch.empty_like(query)
        lse = query.new_empty((num_tokens, num_heads, 1, 1), dtype=torch.float32)
        fused(
            query,
            rows,
            rows,
            out,
            lse,
            softmax_lse_flag=True,
            block_table=table,
            block_size=batch.block_size,
            num_heads=num_heads,
            num_key_value_heads=1,
            scale=size**-0.5,
            input_layout="BSND",
        )
        return Partial(out[:, 0], lse.flatten(1))

    return attend


def _rotate(x: Tensor, angles: Angles) -> Tensor:
    return torch_npu.npu_rotary_mul(x, angles.cos, angles.sin, rotary_mode="interleave")
