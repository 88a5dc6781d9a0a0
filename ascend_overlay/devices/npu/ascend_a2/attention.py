"""Offers attention on the A2 and A3. Unlike the 310P's, it takes all lengths on the host."""

from collections.abc import Sequence
from functools import partial

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional
from torch.utils.weak import WeakTensorKeyDictionary

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Attend, AttentionInputs, AttentionKernel, WriteCache
from ascend_overlay.devices.native.gathered_decode import gathered_decode
from ascend_overlay.devices.npu import atb
from ascend_overlay.devices.npu.ascend_a2.graph_tasks import (
    FusedAttention,
    PagedAttention,
    fused_v2,
)
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops import attention as ops
from ascend_overlay.devices.ops.cache import WRITE_CACHE
from ascend_overlay.devices.shapes import AttentionShape, Page

CANDIDATES = CandidateTable()
_FUSED = "npu_fused_infer_attention_score"
_FUSED_HEAD_SIZES = (128, 192)  # documented for packed tokens; others are tried all the same
_MAX_PACKED_HEAD_SIZE = 256  # wider heads go request by request
_PROMPT_BLOCK_STEP = 128  # which must then divide the block size
_MAX_SINK_HEAD_SIZE = 128
_ATB_MAX_ELEMENTS, _ATB_UNLIMITED_HEAD_SIZE = 16384, 256  # of block size times a smaller head size
_MASK_SIDE = 2048  # the one size that serves any context
_NO_MASK, _CAUSAL_FROM_THE_END, _BAND = 0, 3, 4  # values of sparse_mode
_RANGE_ARGUMENTS = WeakTensorKeyDictionary()  # by the scale of a layer's int8 K

Candidates = list[Candidate[AttentionKernel]]


@CANDIDATES.offer(WRITE_CACHE)
def _offer_write(device: Device, page: Page) -> list[Candidate[WriteCache]]:
    return [
        Candidate("_npu_reshape_and_cache", atb.write_cache),
        Candidate("npu_scatter_pa_kv_cache", _scatter),
    ]


@CANDIDATES.offer(ops.WINDOWED, ops.TWO_WAY)
def _offer_paged(device: Device, shape: AttentionShape) -> Candidates:
    if shape.head_size > _MAX_PACKED_HEAD_SIZE or not shape.has_plain_softmax:
        return []
    return [Candidate(_FUSED, partial(_fused_paged, device), shape.head_size in _FUSED_HEAD_SIZES)]


@CANDIDATES.offer(ops.CHUNKED_PREFILL)
def _offer_chunked(device: Device, shape: AttentionShape) -> Candidates:
    return [*_offer_paged(device, shape), *_offer_by_request(device, shape)]


@CANDIDATES.offer(ops.PREFILL)
def _offer_prefill(device: Device, shape: AttentionShape) -> Candidates:
    packed = _offer_packed(device, shape) if shape.head_size <= _MAX_PACKED_HEAD_SIZE else []
    return [*packed, *_offer_by_request(device, shape)]


def _offer_by_request(device: Device, shape: AttentionShape) -> Candidates:
    """Serve heads too wide for packed tokens. Only some releases of CANN pack heads of 256."""
    if shape.head_size <= max(_FUSED_HEAD_SIZES) or shape.block_size % _PROMPT_BLOCK_STEP:
        return []
    return [Candidate(f"{_FUSED} (by request)", partial(_fused_by_request, device))]


@CANDIDATES.offer(ops.DECODE)
def _offer_decode(device: Device, shape: AttentionShape) -> Candidates:
    size = shape.head_size
    if size < _ATB_UNLIMITED_HEAD_SIZE and size * shape.block_size > _ATB_MAX_ELEMENTS:
        return _offer_one_token(device, shape)
    fused = _offer_paged(device, shape) or _offer_one_token(device, shape)
    return [Candidate("_npu_paged_attention", partial(_decode, device)), *fused]


@CANDIDATES.offer(ops.WINDOWED_DECODE, ops.INT8_DECODE)
def _offer_one_token(device: Device, shape: AttentionShape) -> Candidates:
    return [Candidate(_FUSED, partial(_fused_one_token, device))] if shape.has_plain_softmax else []


@CANDIDATES.offer(ops.SINK_ATTENTION)
def _offer_sinks(device: Device, shape: AttentionShape) -> Candidates:
    if shape.dtype != torch.bfloat16 or shape.head_size > _MAX_SINK_HEAD_SIZE:
        return []
    # vllm-ascend serves gpt-oss so, whose heads of 64 Huawei documents only where none share a K.
    return [Candidate(f"{_FUSED}_v2", partial(_fused_with_sinks, device), shape.head_size == 128)]


@CANDIDATES.offer(ops.SINK_DECODE)
def _offer_sink_decode(device: Device, shape: AttentionShape) -> Candidates:
    return [*_offer_sinks(device, shape), gathered_decode(device, shape)]


@CANDIDATES.offer(ops.CAPPED_DECODE)
def _offer_capped_decode(device: Device, shape: AttentionShape) -> Candidates:
    return [gathered_decode(device, shape)]  # no operator takes a soft cap


@CANDIDATES.offer(ops.EXPANDED_PREFILL, ops.BIDIRECTIONAL)
def _offer_packed(device: Device, shape: AttentionShape) -> Candidates:
    size = shape.head_size
    documented = size in _FUSED_HEAD_SIZES
    found: Candidates = [Candidate(_FUSED, partial(_fused_packed, device, size), documented)]
    if not documented and (wider := [width for width in _FUSED_HEAD_SIZES if width > size]):
        found.append(Candidate(f"{_FUSED} (padded)", partial(_fused_packed, device, wider[0])))
    return found


def _scatter(key: Tensor, value: Tensor, cache: Sequence[Tensor], slots: Tensor) -> None:
    # The default mode is for an NZ cache.
    torch_npu.npu_scatter_pa_kv_cache(
        key.contiguous(), value.contiguous(), cache[0], cache[1], slots, cache_mode="Norm"
    )


def _decode(device: Device, batch: Batch) -> Attend:
    arguments = {"block_table": device.block_table_of(batch)}
    operator = PagedAttention(batch)

    def attend(inputs: AttentionInputs) -> None:
        atb.attend_paged(operator, arguments, inputs._replace(query=inputs.query.contiguous()))

    return attend


def _fused_packed(device: Device, width: int, batch: Batch) -> Attend:
    """Attend with no cache, with heads padded with zeros to `width`, which changes no score."""
    ends = batch.query_lens.cumsum().tolist()
    lengths = {"actual_seq_lengths": ends, "actual_seq_lengths_kv": ends}
    arguments = masking(device, batch) | lengths | {"input_layout": "TND"}

    def attend(inputs: AttentionInputs) -> None:
        extra = width - inputs.query.shape[2]
        qkv = ((functional.pad(x, (0, extra)) if extra else x).contiguous() for x in inputs.qkv)
        result, _ = torch_npu.npu_fused_infer_attention_score(*qkv, **_heads(inputs), **arguments)
        inputs.out.copy_(result[..., : inputs.out.shape[2]])

    return attend


def _fused_paged(device: Device, batch: Batch) -> Attend:
    batch = batch.within_window()
    arguments = masking(device, batch) | _table(device, batch)
    arguments |= {"actual_seq_lengths": batch.query_lens.cumsum().tolist(), "input_layout": "TND"}
    fused = FusedAttention(batch)  # with a table, the contexts' lengths are not cumulative

    def attend(inputs: AttentionInputs) -> None:
        keys, values = (blocks.flatten(2) for blocks in inputs.cache)
        fused(inputs.query.contiguous(), keys, values, inputs.out, **_heads(inputs), **arguments)

    return attend


def _fused_with_sinks(device: Device, batch: Batch) -> Attend:
    batch = batch.within_window()
    arguments = masking(device, batch) | _table(device, batch)
    arguments |= {"actual_seq_qlen": batch.query_lens.cumsum().tolist(), "input_layout": "TND"}
    fused = FusedAttention(batch, fused_v2())

    def attend(inputs: AttentionInputs) -> None:
        keys, values = (blocks.flatten(2) for blocks in inputs.cache)
        fused(
            inputs.query.contiguous(),
            keys,
            values,
            inputs.out,
            learnable_sink=inputs.sinks,
            num_query_heads=inputs.query.shape[1],
            num_key_value_heads=inputs.key.shape[1],
            softmax_scale=inputs.scale,
            **arguments,
        )

    return attend


def _fused_by_request(device: Device, batch: Batch) -> Attend:
    """Attend with a call for each request, in the one layout that takes heads of up to 512."""
    bounds = [0, *batch.query_lens.cumsum().tolist()]
    calls = []
    for row in range(len(batch)):
        request = batch.take(slice(row, row + 1))
        arguments = _table(device, request) | {"input_layout": "BSND"}
        if request.num_tokens > 1:  # a lone token sees all, and would misread the fixed mask
            arguments |= masking(device, request)
        calls.append((slice(bounds[row], bounds[row + 1]), FusedAttention(request), arguments))

    def attend(inputs: AttentionInputs) -> None:
        keys, values = (blocks.flatten(2) for blocks in inputs.cache)
        for tokens, fused, arguments in calls:
            query, out = inputs.query[None, tokens].contiguous(), inputs.out[None, tokens]
            fused(query, keys, values, out, **_heads(inputs), **arguments)

    return attend


def _fused_one_token(device: Device, batch: Batch) -> Attend:
    """Attend with one token a request. This form takes any head size and int8, but no band."""
    batch = batch.within_window()
    arguments = _table(device, batch) | {"input_layout": "BSND"}
    if batch.window:  # the first block may start before the window
        width = batch.block_table.shape[1] * batch.block_size
        columns = torch.arange(width, dtype=torch.int32, device=device.torch_device)
        starts = device.context_lens_of(batch).view(-1, 1, 1, 1) - batch.window
        arguments["atten_mask"] = columns < starts
    fused = FusedAttention(batch)

    def attend(inputs: AttentionInputs) -> None:
        query, out = inputs.query.contiguous()[:, None], inputs.out[:, None]
        keys, values = (blocks.flatten(2) for blocks in inputs.cache)
        fused(query, keys, values, out, **_heads(inputs), **_ranges(inputs), **arguments)

    return attend


def _heads(inputs: AttentionInputs) -> dict[str, object]:
    return {
        "num_heads": inputs.query.shape[1],
        "num_key_value_heads": inputs.key.shape[1],
        "scale": inputs.scale,
    }


def _table(device: Device, batch: Batch) -> dict[str, object]:
    return {"block_table": device.block_table_of(batch), "block_size": batch.block_size}


def _ranges(inputs: AttentionInputs) -> dict[str, Tensor]:
    """Return an int8 cache's scales in the query's dtype. The operator adds its offsets."""
    if not inputs.kv_scales:
        return {}
    key, value = inputs.kv_scales
    if key.scale not in _RANGE_ARGUMENTS:
        ranges = {
            "key_antiquant_scale": key.scale,
            "key_antiquant_offset": -key.offset,
            "value_antiquant_scale": value.scale,
            "value_antiquant_offset": -value.offset,
        }
        row = partial(inputs.query.new_empty, 1, inputs.key[0].numel())
        _RANGE_ARGUMENTS[key.scale] = {name: row().copy_(x) for name, x in ranges.items()}
    return _RANGE_ARGUMENTS[key.scale]


def masking(device: Device, batch: Batch) -> dict[str, object]:
    """Return the fused operator's arguments that say which tokens each one sees."""
    if not batch.causal and batch.window is None:
        return {"sparse_mode": _NO_MASK}
    mask = device.constant("fused attention mask", partial(_causal_mask, device))
    if batch.window is None:
        return {"sparse_mode": _CAUSAL_FROM_THE_END, "atten_mask": mask}
    ahead = 0 if batch.causal else int(batch.query_lens.max())
    band = {"pre_tokens": batch.window - 1, "next_tokens": ahead}
    return {"sparse_mode": _BAND, "atten_mask": mask, **band}


def _causal_mask(device: Device) -> Tensor:
    hidden = torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.int8, device="cpu").triu_(1)
    return hidden.to(device.torch_device)
