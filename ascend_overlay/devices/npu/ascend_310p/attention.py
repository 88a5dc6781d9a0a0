"""Offers attention through the 310P's ATB operators.

torch_npu does not check which side a length tensor is on, and a card misreads the wrong one:
query lengths belong on the host, context lengths and block tables on the card. All are int32.
The operators with a fixed mask come first. An NNAL from before mid-2026 lacks them.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch_npu
from torch import Tensor

from ascend_overlay.devices.batch import MAX_KEPT_BYTES, Batch, keep_if_small
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import (
    MAX_REQUESTS,
    Attend,
    AttentionInputs,
    AttentionKernel,
    WriteCache,
)
from ascend_overlay.devices.native.gathered_decode import gathered_decode
from ascend_overlay.devices.npu import atb
from ascend_overlay.devices.npu.ascend_310p import masks
from ascend_overlay.devices.npu.ascend_310p.masks import padded
from ascend_overlay.devices.npu.base import TILE
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops import attention as ops
from ascend_overlay.devices.ops.cache import WRITE_CACHE
from ascend_overlay.devices.shapes import AttentionShape, Page
from ascend_overlay.math_utils import round_up

CANDIDATES = CandidateTable()
_MAX_MASK_ELEMENTS = MAX_KEPT_BYTES // 2
_FLASH_V3_CAUSAL = 3  # mask_type values
_SPLITFUSE_V2_CAUSAL = 5
_FLASH_V3 = "_npu_flash_attention_v3"
_SPLITFUSE = "_npu_paged_attention_splitfuse"

Candidates = list[Candidate[AttentionKernel]]


@CANDIDATES.offer(WRITE_CACHE)
def _offer_write(device: Device, page: Page) -> list[Candidate[WriteCache]]:
    return [Candidate("_npu_reshape_and_cache", atb.write_cache)]


@CANDIDATES.offer(ops.DECODE)
def _offer_decode(device: Device, shape: AttentionShape) -> Candidates:
    return [Candidate("_npu_paged_attention", partial(_decode, device))]


@CANDIDATES.offer(ops.PREFILL)
def _offer_prefill(device: Device, shape: AttentionShape) -> Candidates:
    return [
        Candidate(_FLASH_V3, partial(_flash_v3, device)),
        Candidate("_npu_flash_attention", partial(_flash, device)),
    ]


@CANDIDATES.offer(ops.CHUNKED_PREFILL)
def _offer_chunked(device: Device, shape: AttentionShape) -> Candidates:
    older: Candidates = [Candidate(_SPLITFUSE, partial(_splitfuse, device))]
    # Only then do the tiles of a query that starts on a block's boundary each lie within a block.
    if shape.block_size == _query_tile_rows(shape.head_size):
        return [Candidate(f"{_SPLITFUSE}_v2", partial(_splitfuse_v2, device)), *older]
    return older


@CANDIDATES.offer(ops.LONG_PREFILL)
def _offer_long(device: Device, shape: AttentionShape) -> Candidates:
    return [Candidate(_FLASH_V3, partial(_flash_v3, device)), *_offer_chunked(device, shape)]


@CANDIDATES.offer(ops.WINDOWED)
def _offer_windowed(device: Device, shape: AttentionShape) -> Candidates:
    # No operator takes a window. The card must show that this one honours it in a mask.
    return [Candidate(_SPLITFUSE, partial(_splitfuse, device), documented=False)]


@CANDIDATES.offer(ops.WINDOWED_DECODE)
def _offer_windowed_decode(device: Device, shape: AttentionShape) -> Candidates:
    return [Candidate(_SPLITFUSE, partial(_windowed_decode, device), documented=False)]


@CANDIDATES.offer(ops.SINK_DECODE, ops.CAPPED_DECODE)
def _offer_gathered(device: Device, shape: AttentionShape) -> Candidates:
    return [gathered_decode(device, shape)]


@CANDIDATES.offer(ops.BIDIRECTIONAL)
def _offer_bidirectional(device: Device, shape: AttentionShape) -> Candidates:
    # vllm-ascend pads the sizes from 65 to 127, though 80 and 96 fill whole tiles.
    width = 128 if 64 < shape.head_size < 128 else padded(shape.head_size)

    def kernel(batch: Batch) -> Attend:
        return partial(atb.attend_unmasked, width, atb.host_lengths(batch.query_lens))

    return [Candidate("_npu_flash_attention_unpad", kernel)]


def _query_tile_rows(head_size: int) -> int:
    """Return how many query tokens splitfuse takes at a time."""
    return min(128, 16384 // head_size // TILE * TILE)


def _decode(device: Device, batch: Batch) -> Attend:
    return partial(atb.attend_paged, torch_npu._npu_paged_attention, _context(device, batch))


def _windowed_decode(device: Device, batch: Batch) -> Attend:
    batch = batch.within_window()
    arguments = _context(device, batch) | {"seq_len": atb.host_lengths(batch.query_lens)}
    columns = batch.block_table.shape[1] * batch.block_size
    mask = masks.decode_mask(device, arguments["context_lens"], columns, batch.window or columns)
    operator = torch_npu._npu_paged_attention_splitfuse
    return partial(atb.attend_paged, operator, arguments | {"mask": mask})


def _flash_v3(device: Device, batch: Batch) -> Attend:
    operator = partial(torch_npu._npu_flash_attention_v3, mask_type=_FLASH_V3_CAUSAL)
    lengths = atb.host_lengths(batch.query_lens)
    return partial(atb.attend_fresh, operator, masks.flash_mask(device), lengths)


def _flash(device: Device, batch: Batch) -> Attend:
    lengths = atb.host_lengths(batch.query_lens)
    operator = torch_npu._npu_flash_attention
    return partial(atb.attend_fresh, operator, masks.flash_mask(device), lengths)


def _splitfuse_v2(device: Device, batch: Batch) -> Attend:
    """Cut requests so that no query tile crosses a block, where this kernel is not causal."""
    pieces = batch.split_at_first_block_boundary(batch.context_lens > masks.FIXED_SIDE)
    firsts = range(0, len(pieces), MAX_REQUESTS)
    calls = [pieces.take(slice(first, first + MAX_REQUESTS)) for first in firsts]
    mask = masks.splitfuse_v2_mask(device)
    operator = partial(torch_npu._npu_paged_attention_splitfuse_v2, mask_type=_SPLITFUSE_V2_CAUSAL)
    return _in_calls(device, operator, calls, lambda _: mask, mask_bytes=0)


def _splitfuse(device: Device, batch: Batch) -> Attend:
    """Cut a long batch into several calls, as this kernel's mask is query tokens by context."""
    batch = batch.within_window()
    columns = round_up(batch.context_lens, TILE)
    max_lens = np.maximum(_MAX_MASK_ELEMENTS // columns // TILE, 1) * TILE
    pieces = batch.split_queries(max_lens).within_window()
    calls = [pieces.take(rows) for rows in _pack_under_mask_limit(pieces)]
    size = sum(2 * padded(call.num_tokens) * padded(call.context_lens.max()) for call in calls)

    def make_mask(call: Batch) -> Tensor:
        return masks.per_token_mask(device, call.positions(), call.window)

    return _in_calls(device, torch_npu._npu_paged_attention_splitfuse, calls, make_mask, size)


def _in_calls(
    device: Device,
    operator: Callable[..., None],
    calls: list[Batch],
    make_mask: Callable[[Batch], Tensor],
    mask_bytes: int,
) -> Attend:
    each_mask = keep_if_small([partial(make_mask, call) for call in calls], mask_bytes)
    arguments = [
        _context(device, call) | {"seq_len": atb.host_lengths(call.query_lens)} for call in calls
    ]
    bounds = np.cumsum([0] + [call.num_tokens for call in calls]).tolist()

    def attend(inputs: AttentionInputs) -> None:
        for number, mask in enumerate(each_mask()):
            part = inputs.take(slice(bounds[number], bounds[number + 1]))
            atb.attend_paged(operator, arguments[number] | {"mask": mask}, part)

    return attend


def _context(device: Device, batch: Batch) -> dict[str, Tensor]:
    return {
        "block_table": device.block_table_of(batch),
        "context_lens": device.context_lens_of(batch),
    }


def _pack_under_mask_limit(pieces: Batch) -> Iterator[slice]:
    start = tokens = longest = 0
    lengths = zip(pieces.query_lens.tolist(), pieces.context_lens.tolist(), strict=True)
    for row, (query_len, context_len) in enumerate(lengths):
        tokens, longest = tokens + query_len, max(longest, context_len)
        too_large = padded(tokens) * padded(longest) > _MAX_MASK_ELEMENTS
        if row > start and (too_large or row - start == MAX_REQUESTS):
            yield slice(start, row)
            start, tokens, longest = row, query_len, context_len
    yield slice(start, len(pieces))
