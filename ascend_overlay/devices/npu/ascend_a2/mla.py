"""Offers MLA's decode and sparse MLA on the A2 and A3, whose operators take DeepSeek's sizes."""

from functools import partial

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch, UploadedBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.mla import AttendMLA, MLAInputs, MLAKernel, Select, SelectKernel
from ascend_overlay.devices.mla_cache import RANK, ROPE_SIZE
from ascend_overlay.devices.native.mla import attend_to_selection
from ascend_overlay.devices.npu.ascend_a2.graph_tasks import FusedAttention, fused_v2
from ascend_overlay.devices.npu.ascend_a2.mla_preprocess import HEAD_COUNTS
from ascend_overlay.devices.npu.base import TILE
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.mla import INT8_MLA_DECODE, MLA_DECODE, SELECT_TOKENS, SPARSE_MLA
from ascend_overlay.devices.shapes import IndexerShape, MLAShape

CANDIDATES = CandidateTable()
_FUSED = "npu_fused_infer_attention_score"
_FEWEST_HEADS_IN_OLDER_CANN = 32
_INDEXER_HEAD_SIZE = 128
_MAX_SELECTED = 2048
_CAUSAL_FROM_THE_END = 3  # a sparse_mode
_ABSORBED = 2  # an attention_mode: key and value are one latent
_BY_TOKEN_AND_HEAD = 3  # a query_quant_mode
_SMALLEST_STEP = 1e-20  # for a query of zeros


def _padded_heads(shape: MLAShape) -> int | None:
    """Return the fewest heads that the operators take for this shape, if they take it."""
    if (shape.rank, shape.rope_size) != (RANK, ROPE_SIZE):
        return None
    return next((count for count in HEAD_COUNTS if count >= shape.num_heads), None)


@CANDIDATES.offer(MLA_DECODE)
def _offer_decode(device: Device, shape: MLAShape) -> list[Candidate[MLAKernel]]:
    if not (heads := _padded_heads(shape)):
        return []
    counts = {heads: _FUSED}
    counts.setdefault(max(heads, _FEWEST_HEADS_IN_OLDER_CANN), f"{_FUSED} (padded)")
    return [Candidate(name, partial(_decode, device, count)) for count, name in counts.items()]


@CANDIDATES.offer(INT8_MLA_DECODE)
def _offer_int8_decode(device: Device, shape: MLAShape) -> list[Candidate[MLAKernel]]:
    if shape.top_k:
        return [Candidate("selected rows", partial(attend_to_selection, device))]
    if not (heads := _padded_heads(shape)) or shape.dtype != torch.bfloat16:
        return []
    return [Candidate(f"{_FUSED}_v2", partial(_int8_decode, device, heads))]


@CANDIDATES.offer(SPARSE_MLA)
def _offer_sparse(device: Device, shape: MLAShape) -> list[Candidate[MLAKernel]]:
    if not (heads := _padded_heads(shape)):
        return []
    return [Candidate("npu_sparse_flash_attention", partial(_sparse, device, heads))]


@CANDIDATES.offer(SELECT_TOKENS)
def _offer_select(device: Device, shape: IndexerShape) -> list[Candidate[SelectKernel]]:
    if (
        shape.head_size != _INDEXER_HEAD_SIZE
        or shape.top_k > _MAX_SELECTED
        or shape.block_size % TILE
    ):
        return []
    return [Candidate("npu_lightning_indexer", partial(_select, device, shape.top_k))]


def _with_heads(heads: int, x: Tensor) -> Tensor:
    """Return [T, heads, size], contiguous. Heads of zeros change no other head."""
    extra = heads - x.shape[1]
    return (functional.pad(x, (0, 0, 0, extra)) if extra else x).contiguous()


def _decode(device: Device, heads: int, batch: Batch) -> AttendMLA:
    table = device.block_table_of(batch)
    fused = FusedAttention(batch)

    def attend(inputs: MLAInputs) -> Tensor:
        query, query_rope = (_with_heads(heads, x)[:, None] for x in inputs[:2])
        latents, rotated = (blocks.flatten(2) for blocks in inputs.cache)
        out = torch.empty_like(query)
        fused(
            query,
            latents,
            latents,
            out,
            query_rope=query_rope,
            key_rope=rotated,
            block_table=table,
            block_size=batch.block_size,
            num_heads=heads,
            num_key_value_heads=1,
            scale=inputs.scale,
            input_layout="BSND",
        )
        return out[:, 0, : inputs.query.shape[1]]

    return attend


def _int8_decode(device: Device, heads: int, batch: Batch) -> AttendMLA:
    """Attend with the query in int8 too, as the operator dequantizes no latents.

    It gets the cached integers as they are. Their scale goes into the query and the result. Their
    offset adds the same to each of a head's scores, so only the result needs it.
    """
    table = device.block_table_of(batch)
    fused = FusedAttention(batch, fused_v2())
    one = torch.ones(1, dtype=torch.float32, device=device.torch_device)

    def attend(inputs: MLAInputs) -> Tensor:
        assert inputs.latent_scale is not None
        scale, offset = inputs.latent_scale
        dtype = inputs.query.dtype
        query = _with_heads(heads, (inputs.query * scale).to(dtype))[:, None]
        rounded, steps = torch_npu.npu_dynamic_quant(query.view(-1, RANK))
        steps = steps.clamp_(min=_SMALLEST_STEP).view(query.shape[:3])
        # The operator multiplies the whole score by the step, the rotated part's share included.
        query_rope = _with_heads(heads, inputs.query_rope)[:, None] / steps[..., None]
        latents, rotated = inputs.cache
        out = torch.empty_like(query)
        fused(
            rounded.view(query.shape),
            latents,
            latents,
            out,
            query_rope=query_rope.to(dtype),
            key_rope=rotated,
            block_table=table,
            block_size=batch.block_size,
            num_query_heads=heads,
            num_key_value_heads=1,
            softmax_scale=inputs.scale,
            input_layout="BSND",
            query_quant_mode=_BY_TOKEN_AND_HEAD,
            dequant_scale_query=steps,
            dequant_scale_key=one,
            dequant_scale_value=one,
        )
        return (out[:, 0, : inputs.query.shape[1]] - offset).mul_(scale).to(dtype)

    return attend


def _select(device: Device, top_k: int, batch: Batch) -> Select:
    table, query_ends, context_lens = _on_device(device, batch)

    def select(query: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        positions, _ = torch_npu.npu_lightning_indexer(
            query.contiguous(),
            keys,
            weights.contiguous(),
            actual_seq_lengths_query=query_ends,
            actual_seq_lengths_key=context_lens,
            block_table=table,
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=top_k,
            sparse_mode=_CAUSAL_FROM_THE_END,
        )
        return positions[:, 0]

    return select


def _sparse(device: Device, heads: int, batch: Batch) -> AttendMLA:
    table, query_ends, context_lens = _on_device(device, batch)

    def attend(inputs: MLAInputs) -> Tensor:
        assert inputs.selected is not None
        latents, rotated = inputs.cache
        out, _, _ = torch_npu.npu_sparse_flash_attention(
            _with_heads(heads, inputs.query),
            latents,
            latents,
            inputs.selected.contiguous()[:, None],
            inputs.scale,
            block_table=table,
            actual_seq_lengths_query=query_ends,
            actual_seq_lengths_kv=context_lens,
            query_rope=_with_heads(heads, inputs.query_rope),
            key_rope=rotated,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=_CAUSAL_FROM_THE_END,
            attention_mode=_ABSORBED,
        )
        return out[:, : inputs.query.shape[1]]

    return attend


def _on_device(device: Device, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Return the block table, where each request's query ends, and the context lengths."""
    if isinstance(batch, UploadedBatch):  # which has one token a row
        ends = torch.arange(1, len(batch) + 1, dtype=torch.int32, device=device.torch_device)
    else:
        ends = device.upload(batch.query_lens.cumsum(), torch.int32)
    return device.block_table_of(batch), ends, device.context_lens_of(batch)
