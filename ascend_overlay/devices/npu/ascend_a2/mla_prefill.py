"""Offers MLA's prefill over a cache on the A2 and A3, which expands it to K and V piece by piece.

Requests that fit in a piece together take one causal call. A longer one takes a causal call for
the end of its context, and an unmasked one for each piece before that. Their results are merged
by their log-sum-exp as they come, so memory does not grow with the context.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.mla import MLAInputs, Prefill, PrefillKernel, UpProjections
from ascend_overlay.devices.mla_cache import ROPE_SIZE, Slots
from ascend_overlay.devices.native.quantized import from_int8
from ascend_overlay.devices.npu.ascend_a2.attention import masking
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.mla import MLA_PREFILL
from ascend_overlay.devices.shapes import MLAShape
from ascend_overlay.math_utils import cdiv

CANDIDATES = CandidateTable()
_HEAD_SIZE = 128  # of a value, and of a key without its rotated part
_WITH_LSE = 1  # an update_type

# Gives the latents [tokens, rank] and the rotated parts [tokens, rope size] of a piece.
_Read = Callable[[Sequence[Tensor]], Sequence[Tensor]]


class _Piece(NamedTuple):
    read: _Read
    arguments: dict[str, object]  # its lengths and its mask


@CANDIDATES.offer(MLA_PREFILL)
def _offer(device: Device, shape: MLAShape) -> list[Candidate[PrefillKernel]]:
    if (shape.nope_size, shape.value_size, shape.rope_size) != (_HEAD_SIZE, _HEAD_SIZE, ROPE_SIZE):
        return []
    indexed = Candidate[PrefillKernel]("npu_attention_update", partial(_prefill, device, _index))
    if shape.int8_cache:  # the operator that gathers takes one dtype for both tensors
        return [indexed]
    return [Candidate("npu_gather_pa_kv_cache", partial(_prefill, device, _gather)), indexed]


def _prefill(
    device: Device, reader: Callable[[Device, Batch], _Read], batch: Batch, piece_len: int
) -> Prefill:
    def prepare(piece: Batch) -> _Piece:
        lengths = {
            "actual_seq_lengths": piece.query_lens.cumsum().tolist(),
            "actual_seq_lengths_kv": piece.context_lens.cumsum().tolist(),
        }
        return _Piece(reader(device, piece), masking(device, piece) | lengths)

    groups = [batch.take(rows) for rows in _groups(batch.context_lens, piece_len)]
    sizes = [group.num_tokens for group in groups]
    prepared = [list(map(prepare, _pieces(group, piece_len))) for group in groups]

    def prefill(inputs: MLAInputs, up: UpProjections) -> Tensor:
        queries = torch.cat((inputs.query, inputs.query_rope), -1).split(sizes)
        parts = [_merged(*pair, inputs, up) for pair in zip(queries, prepared, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    return prefill


def _groups(context_lens: np.ndarray, piece_len: int) -> Iterator[slice]:
    """Yield runs of requests whose contexts fit in one piece together. A longer one is alone."""
    ends, first = context_lens.cumsum(), 0
    while first < len(ends):
        limit = ends[first] - context_lens[first] + piece_len
        stop = max(int(ends.searchsorted(limit, "right")), first + 1)
        yield slice(first, stop)
        first = stop


def _pieces(group: Batch, piece_len: int) -> Iterator[Batch]:
    """Cut a context between blocks. The causal piece must hold the whole query, however long.

    With blocks of 4 and pieces of 8, a query of 3 in a context of 18 has the causal piece 12 to 17,
    and the unmasked ones 0 to 7 and 8 to 11.
    """
    size, length = group.block_size, int(group.context_lens.sum())
    if length <= piece_len:
        yield group
        return
    causal_start = min(cdiv(length - piece_len, size), (length - group.num_tokens) // size) * size
    bounds = [(x, min(x + piece_len, causal_start)) for x in range(0, causal_start, piece_len)]
    for start, stop in (causal_start, length), *bounds:
        table = group.block_table[:, start // size : cdiv(stop, size)]
        yield Batch(group.query_lens, np.array([stop - start]), table, size, causal=stop == length)


def _gather(device: Device, piece: Batch) -> _Read:
    table, lengths = device.block_table_of(piece), device.context_lens_of(piece)
    num_tokens = int(piece.context_lens.sum())

    def read(cache: Sequence[Tensor]) -> Sequence[Tensor]:
        latent, rotated = (blocks.new_empty(num_tokens, *blocks.shape[2:]) for blocks in cache)
        torch_npu.npu_gather_pa_kv_cache(cache[0], cache[1], table, lengths, latent, rotated)
        return latent[:, 0], rotated[:, 0]

    return read


def _index(device: Device, piece: Batch) -> _Read:
    """Read by indexing. The slots are listed in each call, so that a step keeps only block ids."""
    size, lengths = piece.block_size, piece.context_lens
    in_use = np.arange(piece.block_table.shape[1]) < cdiv(lengths, size)[:, None]
    starts = device.upload(piece.block_table[in_use].astype(np.int64) * size, torch.int64)
    room = (lengths[:, None] - np.arange(piece.block_table.shape[1]) * size)[in_use]
    # Only a group of several requests has gaps, after the last token of each.
    filled = np.flatnonzero(np.arange(size) < room[:, None])
    kept = device.upload(filled, torch.int64) if len(piece) > 1 else slice(len(filled))

    def read(cache: Sequence[Tensor]) -> Sequence[Tensor]:
        every = starts[:, None] + torch.arange(size, device=starts.device)
        return list(map(Slots(every.flatten()[kept], size).read, cache))

    return read


def _merged(query: Tensor, pieces: list[_Piece], inputs: MLAInputs, up: UpProjections) -> Tensor:
    if len(pieces) == 1:
        return _attend(query, pieces[0], inputs, up, with_lse=False)[0]
    results = (_attend(query, piece, inputs, up, with_lse=True) for piece in pieces)
    # In float32, or each merge would round the sum again.
    flat = ((out.flatten(0, 1).float(), lse.flatten()) for out, lse in results)
    total, total_lse = next(flat)
    for out, lse in flat:
        total, total_lse = torch_npu.npu_attention_update([total_lse, lse], [total, out], _WITH_LSE)
    return total.to(query.dtype).unflatten(0, query.shape[:2])


def _attend(
    query: Tensor, piece: _Piece, inputs: MLAInputs, up: UpProjections, with_lse: bool
) -> Pair:
    latent, rotated = piece.read(inputs.cache)
    if inputs.latent_scale:
        latent = from_int8(latent, inputs.latent_scale, query.dtype)
    heads = query.shape[1]
    key = (latent @ up.key.flatten(0, 1).T).unflatten(1, (heads, -1))
    key = torch.cat((key, rotated[:, None].expand(-1, heads, -1)), -1)
    value = torch.bmm(latent.expand(heads, -1, -1), up.value).transpose(0, 1).contiguous()
    return torch_npu.npu_fused_infer_attention_score(
        query,
        key,
        value,
        num_heads=heads,
        num_key_value_heads=heads,
        scale=inputs.scale,
        input_layout="TND",
        softmax_lse_flag=with_lse,
        **piece.arguments,
    )
