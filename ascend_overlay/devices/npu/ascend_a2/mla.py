"""Offers MLA on the A2 and A3, whose operators are made for DeepSeek's sizes."""

from functools import partial

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import AttendMLA, MLAInputs, MLAKernel, Select, SelectKernel
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.mla import MLA_DECODE, SELECT_TOKENS, SPARSE_MLA
from ascend_overlay.devices.shapes import IndexerShape, MLAShape

CANDIDATES = CandidateTable()
_RANK, _ROPE_SIZE = 512, 64
_HEAD_COUNTS = (32, 64, 128)
_INDEXER_HEAD_SIZE = 128
_MAX_SELECTED = 2048
_CAUSAL_FROM_THE_END = 3  # a sparse_mode
_ABSORBED = 2  # an attention_mode: key and value are one latent


def _takes(shape: MLAShape) -> bool:
    has_sizes = shape.rank == _RANK and shape.rope_size == _ROPE_SIZE
    return has_sizes and shape.num_heads <= _HEAD_COUNTS[-1]


@CANDIDATES.offer(MLA_DECODE)
def _offer_decode(device: Device, shape: MLAShape) -> list[Candidate[MLAKernel]]:
    kernel = partial(_decode, device)
    return [Candidate("npu_fused_infer_attention_score", kernel)] if _takes(shape) else []


@CANDIDATES.offer(SPARSE_MLA)
def _offer_sparse(device: Device, shape: MLAShape) -> list[Candidate[MLAKernel]]:
    kernel = partial(_sparse, device)
    return [Candidate("npu_sparse_flash_attention", kernel)] if _takes(shape) else []


@CANDIDATES.offer(SELECT_TOKENS)
def _offer_select(device: Device, shape: IndexerShape) -> list[Candidate[SelectKernel]]:
    if shape.head_size != _INDEXER_HEAD_SIZE or shape.top_k > _MAX_SELECTED:
        return []
    return [Candidate("npu_lightning_indexer", partial(_select, device, shape.top_k))]


def _decode(device: Device, batch: Batch) -> AttendMLA:
    table = device.block_table_of(batch)
    lengths = batch.context_lens.tolist()

    def attend(inputs: MLAInputs) -> Tensor:
        heads = inputs.query.shape[1]
        taken = next(count for count in _HEAD_COUNTS if count >= heads)
        query, query_rope = (
            functional.pad(x, (0, 0, 0, taken - heads)).contiguous()[:, None]
            for x in (inputs.query, inputs.query_rope)
        )
        latents, rotated = (blocks.flatten(2) for blocks in inputs.cache)
        result, _ = torch_npu.npu_fused_infer_attention_score(
            query,
            latents,
            latents,
            query_rope=query_rope,
            key_rope=rotated,
            actual_seq_lengths_kv=lengths,
            block_table=table,
            block_size=batch.block_size,
            num_heads=taken,
            num_key_value_heads=1,
            scale=inputs.scale,
            input_layout="BSND",
        )
        return result[:, 0, :heads]

    return attend


def _select(device: Device, top_k: int, batch: Batch) -> Select:
    table, query_ends, context_lens = _upload(device, batch)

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


def _sparse(device: Device, batch: Batch) -> AttendMLA:
    table, query_ends, context_lens = _upload(device, batch)

    def attend(inputs: MLAInputs) -> Tensor:
        assert inputs.selected is not None
        latents, rotated = inputs.cache
        return torch_npu.npu_sparse_flash_attention(
            inputs.query.contiguous(),
            latents,
            latents,
            inputs.selected.contiguous()[:, None],
            inputs.scale,
            block_table=table,
            actual_seq_lengths_query=query_ends,
            actual_seq_lengths_kv=context_lens,
            query_rope=inputs.query_rope.contiguous(),
            key_rope=rotated,
            layout_query="TND",
            layout_kv="PA_BSND",
            sparse_mode=_CAUSAL_FROM_THE_END,
            attention_mode=_ABSORBED,
        )[0]

    return attend


def _upload(device: Device, batch: Batch) -> list[Tensor]:
    arrays = batch.block_table, batch.query_lens.cumsum(), batch.context_lens
    return [device.upload(array, torch.int32) for array in arrays]
