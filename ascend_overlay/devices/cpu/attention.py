"""Offers the host's attention in float32. A decode reads K and V in place, with no gather."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch, ordinals
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Attend, AttentionInputs, AttentionKernel, WriteCache
from ascend_overlay.devices.native.attention import NativeAttention
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.attention import DECODE, PREFILL
from ascend_overlay.devices.ops.cache import WRITE_CACHE
from ascend_overlay.devices.shapes import AttentionShape, Page

CANDIDATES = CandidateTable()
_MAX_SCORES = 2**22  # each takes some 40 bytes of indices and temporaries


def _write_cache(key: Tensor, value: Tensor, cache: Sequence[Tensor], slots: Tensor) -> None:
    for blocks, rows in zip(cache, (key, value), strict=True):
        blocks.view(-1, *map(int, rows.shape[1:])).index_put_((slots,), rows)


def _prefill(batch: Batch) -> Attend:
    """Make a call for each prompt, as the kernel skips the masked half only if it has no mask."""
    lengths = batch.query_lens.tolist()

    def attend(inputs: AttentionInputs) -> None:
        tensors = *inputs.qkv, inputs.out
        by_prompt = (x.transpose(0, 1)[None].split(lengths, dim=2) for x in tensors)
        for query, key, value, out in zip(*by_prompt, strict=True):
            out[:] = functional.scaled_dot_product_attention(
                query, key, value, is_causal=True, scale=inputs.scale, enable_gqa=True
            )

    return attend


class Scores(NamedTuple):
    """Describes a decode's scores as a sparse matrix, by tensors alone, so that a trace holds it.

    It has a row for each head of each request, and a column for each head of each cache slot.
    """

    offsets: Tensor  # where each row starts
    rows: Tensor  # of each score
    columns: Tensor
    zeros: Tensor  # the matrix

    @classmethod
    def of(cls, shape: AttentionShape, batch: Batch, keys: Tensor) -> "Scores":
        offsets, rows, columns = map(torch.from_numpy, _pattern(shape, batch))
        size = len(offsets) - 1, keys.numel() // shape.head_size
        values = torch.zeros(len(columns), dtype=torch.float32)
        with warnings.catch_warnings(action="ignore"):  # that the format is in beta
            # Its columns are not in order, which the product does not need.
            zeros = torch.sparse_csr_tensor(offsets, columns, values, size, check_invariants=False)
        return cls(offsets, rows, columns, zeros)

    def attend(self, inputs: AttentionInputs) -> None:
        size = int(inputs.query.shape[2])
        keys, values = (blocks.view(-1, size) for blocks in inputs.cache)
        query = inputs.query.reshape(-1, size)
        scores = torch.sparse.sampled_addmm(
            self.zeros, query, keys.t(), alpha=inputs.scale
        ).values()
        weights = (scores - self._by_row(scores, "max").index_select(0, self.rows)).exp_()
        summed, *_ = torch.embedding_bag(
            values, self.columns, self.offsets, per_sample_weights=weights, include_last_offset=True
        )
        inputs.out.view(-1, size).copy_(summed.div_(self._by_row(weights, "sum").unsqueeze(1)))

    def _by_row(self, values: Tensor, reduction: str) -> Tensor:
        return torch.segment_reduce(values, reduction, offsets=self.offsets, unsafe=True)


def scores_fit(shape: AttentionShape, batch: Batch, keys: Tensor) -> bool:
    """Report whether `Scores` can serve. Profiling lets one block stand for a long context."""
    fits_the_cache = batch.context_lens.max() <= len(keys) * batch.block_size
    return bool(fits_the_cache) and int(batch.context_lens.sum()) * shape.num_heads <= _MAX_SCORES


@dataclass(frozen=True)
class SparseDecode:
    """Decodes through `Scores` where those fit, and else through another kernel."""

    shape: AttentionShape
    otherwise: AttentionKernel

    def __call__(self, batch: Batch) -> Attend:
        by_cache_size: dict[int, Attend] = {}

        def attend(inputs: AttentionInputs) -> None:
            keys = inputs.cache[0]
            if len(keys) not in by_cache_size:
                fits = scores_fit(self.shape, batch, keys)
                found = Scores.of(self.shape, batch, keys).attend if fits else self.otherwise(batch)
                by_cache_size[len(keys)] = found
            by_cache_size[len(keys)](inputs)

        return attend


def _pattern(shape: AttentionShape, batch: Batch) -> tuple[np.ndarray, ...]:
    """Return where each row starts, and the row and column of each score."""
    lengths = batch.context_lens.astype(np.int64)
    heads = shape.num_heads
    blocks, within = np.divmod(ordinals(lengths), batch.block_size)
    ids = batch.block_table[np.repeat(np.arange(len(batch)), lengths), blocks].astype(np.int64)
    slots = ids * batch.block_size + within

    row_lengths = np.repeat(lengths, heads)
    offsets = np.concatenate(([0], row_lengths.cumsum()))
    rows = np.repeat(np.arange(len(row_lengths)), row_lengths)
    shift = np.repeat(lengths.cumsum() - lengths, heads) - offsets[:-1]
    kv_heads = np.tile(np.arange(heads) // (heads // shape.num_kv_heads), len(batch))
    columns = slots[np.arange(len(rows)) + shift[rows]] * shape.num_kv_heads + kv_heads[rows]
    return offsets, rows, columns


@CANDIDATES.offer(WRITE_CACHE)
def _offer_write(device: Device, page: Page) -> list[Candidate[WriteCache]]:
    return [Candidate("index_put_", _write_cache)] if page.dtype == torch.float32 else []


@CANDIDATES.offer(PREFILL)
def _offer_prefill(device: Device, shape: AttentionShape) -> list[Candidate[AttentionKernel]]:
    return [Candidate("causal_attention", _prefill)] if shape.dtype == torch.float32 else []


@CANDIDATES.offer(DECODE)
def _offer_decode(device: Device, shape: AttentionShape) -> list[Candidate[AttentionKernel]]:
    kernel = SparseDecode(shape, NativeAttention(device, shape))
    return [Candidate("sampled_addmm", kernel)] if shape.dtype == torch.float32 else []
