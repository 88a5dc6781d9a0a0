"""Attention through the 310P's ATB operators.

torch_npu does not check which side a length tensor is on, and a card misreads the wrong one:
query lengths belong on the host, context lengths and block tables on the card. All are int32.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch_npu
from torch import Tensor

from ascend_overlay.devices.batch import MAX_KEPT_BYTES, Batch, keep_if_small
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import MAX_REQUESTS, Attend, AttentionInputs, Candidate
from ascend_overlay.devices.npu import atb
from ascend_overlay.devices.npu.ascend_310p.masks import FIXED_SIDE, Masks, padded
from ascend_overlay.devices.npu.base import TILE
from ascend_overlay.devices.shapes import ModelShape

_MAX_MASK_ELEMENTS = MAX_KEPT_BYTES // 2
_FLASH_V3_CAUSAL = 3  # mask_type values
_SPLITFUSE_V2_CAUSAL = 5


def attention_candidates(device: Device, shape: ModelShape) -> dict[str, list[Candidate]]:
    """The fixed-mask operators come first; an NNAL from before mid-2026 lacks them."""
    attention = _Attention(device)
    flash_v3 = Candidate("_npu_flash_attention_v3", attention.flash_v3)
    chunked = [Candidate("_npu_paged_attention_splitfuse", attention.splitfuse)]
    # Only then do the tiles of a query that starts on a block's boundary each lie within a block.
    if shape.block_size == _query_tile_rows(shape.head_size):
        chunked.insert(0, Candidate("_npu_paged_attention_splitfuse_v2", attention.splitfuse_v2))
    return {
        "write_cache": [Candidate("_npu_reshape_and_cache", atb.write_cache)],
        "decode": [Candidate("_npu_paged_attention", attention.decode)],
        "prefill": [flash_v3, Candidate("_npu_flash_attention", attention.flash)],
        "long_prefill": [flash_v3, *chunked],
        "chunked_prefill": chunked,
        # No operator takes a window. The card must show that this one honours it in a mask.
        "windowed": [Candidate("_npu_paged_attention_splitfuse", attention.splitfuse, False)],
        "bidirectional": _unmasked_candidates(shape.encoder.head_size) if shape.encoder else [],
    }


def _query_tile_rows(head_size: int) -> int:
    """Return how many query tokens splitfuse takes at a time."""
    return min(128, 16384 // head_size // TILE * TILE)


def _unmasked_candidates(head_size: int) -> list[Candidate]:
    # vllm-ascend pads the sizes from 65 to 127, though 80 and 96 fill whole tiles.
    width = 128 if 64 < head_size < 128 else padded(head_size)

    def kernel(batch: Batch) -> Attend:
        return partial(atb.attend_unmasked, width, atb.host_lengths(batch.query_lens))

    return [Candidate("_npu_flash_attention_unpad", kernel)]


class _Attention:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._masks = Masks(device)

    def decode(self, batch: Batch) -> Attend:
        return partial(atb.attend_paged, torch_npu._npu_paged_attention, self._context(batch))

    def flash_v3(self, batch: Batch) -> Attend:
        operator = partial(torch_npu._npu_flash_attention_v3, mask_type=_FLASH_V3_CAUSAL)
        return partial(
            atb.attend_fresh, operator, self._masks.square, atb.host_lengths(batch.query_lens)
        )

    def flash(self, batch: Batch) -> Attend:
        operator = torch_npu._npu_flash_attention
        return partial(
            atb.attend_fresh, operator, self._masks.square, atb.host_lengths(batch.query_lens)
        )

    def splitfuse_v2(self, batch: Batch) -> Attend:
        """Beyond its mask's side, this kernel is causal only if no query tile crosses a block."""
        pieces = batch.split_at_first_block_boundary(batch.context_lens > FIXED_SIDE)
        firsts = range(0, len(pieces), MAX_REQUESTS)
        calls = [pieces.take(slice(first, first + MAX_REQUESTS)) for first in firsts]
        mask = self._masks.splitfuse_v2
        operator = partial(
            torch_npu._npu_paged_attention_splitfuse_v2, mask_type=_SPLITFUSE_V2_CAUSAL
        )
        return self._in_calls(operator, calls, lambda _: mask, mask_bytes=0)

    def splitfuse(self, batch: Batch) -> Attend:
        """This kernel's mask is query tokens by context, so a long batch takes several calls."""
        batch = batch.within_window()
        columns = -(-batch.context_lens // TILE) * TILE
        max_lens = np.maximum(_MAX_MASK_ELEMENTS // columns // TILE, 1) * TILE
        pieces = batch.split_queries(max_lens).within_window()
        calls = [pieces.take(rows) for rows in _pack_under_mask_limit(pieces)]
        size = sum(2 * padded(call.num_tokens) * padded(call.context_lens.max()) for call in calls)
        operator = torch_npu._npu_paged_attention_splitfuse
        return self._in_calls(
            operator, calls, lambda call: self._masks.rows(call.positions(), call.window), size
        )

    def _in_calls(
        self,
        operator: Callable[..., None],
        calls: list[Batch],
        make_mask: Callable[[Batch], Tensor],
        mask_bytes: int,
    ) -> Attend:
        masks = keep_if_small([partial(make_mask, call) for call in calls], mask_bytes)
        arguments = [
            self._context(call) | {"seq_len": atb.host_lengths(call.query_lens)} for call in calls
        ]
        bounds = np.cumsum([0] + [call.num_tokens for call in calls]).tolist()

        def attend(inputs: AttentionInputs) -> None:
            for number, mask in enumerate(masks()):
                part = inputs.take(slice(bounds[number], bounds[number + 1]))
                atb.attend_paged(operator, arguments[number] | {"mask": mask}, part)

        return attend

    def _context(self, batch: Batch) -> dict[str, Tensor]:
        fields = "block_table", "context_lens"
        return {name: self._device.field_of(batch, name) for name in fields}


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
