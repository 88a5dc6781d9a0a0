"""Defines MLA over its compressed cache, and the indexer that makes it sparse."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.kernels import SPLIT_KV_LEN
from ascend_overlay.devices.mla import (
    MLAInputs,
    MLAKernel,
    PrefillKernel,
    SelectKernel,
    UpProjections,
)
from ascend_overlay.devices.mla_cache import CacheOrder, Slots
from ascend_overlay.devices.native.mla import NativeIndexer, NativeMLA
from ascend_overlay.devices.op import Op, Outcome, Resolver
from ascend_overlay.devices.ops.samples import Samples, attend, visible
from ascend_overlay.devices.shapes import IndexerShape, MLAShape, SampleModel

MLAOp = Op[MLAShape, MLAKernel]


def _make_up(
    samples: Samples, shape: MLAShape, query_lens: list[int], context_lens: list[int], query: Tensor
) -> tuple[Batch, MLAInputs, Callable[[Tensor], list[Tensor]]]:
    """Return a batch over a cache, and what gives each request's result for an absorbed query."""
    sizes = [shape.rank, shape.rope_size]
    batch, num_blocks, slots, _ = samples.scatter(query_lens, context_lens, shape.block_size)
    key = samples.random(len(slots), 1, sum(sizes))
    where = num_blocks, shape.block_size, slots
    latents, rotated = key.split(sizes, -1)
    latent_scale = selected = None
    if shape.int8_cache:
        first, latent_scale = samples.cached_in_int8(*where, latents)
    else:
        first = samples.cached(*where, latents)
    by_row = first, samples.cached(*where, rotated)
    cache = CacheOrder.of(samples.device, shape).view([torch.zeros_like(x) for x in by_row])
    in_use = Slots(samples.move(slots), shape.block_size)
    for blocks, source in zip(cache, by_row, strict=True):
        in_use.write(blocks, in_use.read(source))
    seen = list(map(visible, query_lens, context_lens))
    if shape.top_k:
        picks = [_best(samples.random(*mask.shape), mask, shape.top_k)[1] for mask in seen]
        seen = [_as_mask(pick, length) for pick, length in zip(picks, context_lens, strict=True)]
        selected = samples.move(torch.cat(picks).int())
    rope, scale = samples.random(*query.shape[:2], shape.rope_size), 1.5 * sum(sizes) ** -0.5

    def expected(absorbed: Tensor) -> list[Tensor]:
        queries = (torch.cat((absorbed, rope), -1) * scale).split(query_lens)
        requests = zip(queries, key.split(context_lens), seen, strict=True)
        return [attend(q, k, k[..., : shape.rank], mask) for q, k, mask in requests]

    inputs = MLAInputs(samples.put(query), samples.put(rope), cache, scale, selected, latent_scale)
    return batch, inputs, expected


def compare_mla(
    samples: Samples,
    shape: MLAShape,
    kernel: MLAKernel,
    query_lens: list[int],
    context_lens: list[int],
) -> Outcome:
    """Run one batch over a compressed cache. Return a pair for each request."""
    query = samples.random(sum(query_lens), shape.num_heads, shape.rank)
    batch, inputs, expected = _make_up(samples, shape, query_lens, context_lens, query)
    return list(zip(kernel(batch)(inputs).split(query_lens), expected(query), strict=True))


def compare_prefill(
    samples: Samples,
    shape: MLAShape,
    kernel: PrefillKernel,
    query_lens: list[int],
    context_lens: list[int],
    piece_len: int,
) -> Outcome:
    """Do the same for a kernel that is given the up-projections."""
    heads, size = shape.num_heads, shape.nope_size
    query = samples.random(sum(query_lens), heads, size)
    batch, inputs, expected = _make_up(samples, shape, query_lens, context_lens, query)
    key_up = samples.random(heads, size, shape.rank, scale=size**-0.5)
    value_up = samples.random(heads, shape.rank, shape.value_size, scale=shape.rank**-0.5)
    up = UpProjections(samples.put(key_up), samples.put(value_up))
    found = kernel(batch, piece_len)(inputs, up).split(query_lens)
    latents = expected(torch.einsum("thd,hdr->thr", query, key_up))
    values = (torch.einsum("thr,hrv->thv", x, value_up) for x in latents)
    return list(zip(found, values, strict=True))


def compare_selection(
    samples: Samples,
    shape: IndexerShape,
    kernel: SelectKernel,
    query_lens: list[int],
    context_lens: list[int],
) -> Outcome:
    """Run the indexer. Compare the scores of its choice, as a near tie may fall either way."""
    batch, num_blocks, slots, new = samples.scatter(query_lens, context_lens, shape.block_size)
    query = samples.random(len(new), shape.num_heads, shape.head_size)
    weights = samples.random(len(new), shape.num_heads)
    key = samples.random(len(slots), 1, shape.head_size)
    keys = samples.cached(num_blocks, shape.block_size, slots, key)
    found = kernel(batch)(samples.put(query), samples.put(weights), keys).cpu().long()
    by_request = (x.split(query_lens) for x in (query, weights, found))
    outcome = []
    for q, w, chosen, k in zip(*by_request, key.split(context_lens), strict=True):
        scores = torch.einsum("qh,qhk->qk", w, (q @ k[:, 0].T).relu())
        seen = visible(len(q), len(k))
        best, positions = _best(scores, seen, shape.top_k)
        in_range = (chosen >= -1) & (chosen < len(k))
        is_chosen = _as_mask(chosen.where(in_range, -1), len(k))
        outcome.append((in_range, torch.ones(positions.shape)))
        outcome.append((_best(scores, is_chosen & seen, shape.top_k)[0], best))
        outcome.append((chosen >= 0, (positions >= 0).float()))
    return outcome


def _best(scores: Tensor, among: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the highest scores and their positions. Where there are too few, 0 and -1 follow."""
    wide = functional.pad(scores.masked_fill(~among, -torch.inf), (0, count), value=-torch.inf)
    best, positions = wide.topk(count)
    return best.nan_to_num(neginf=0), positions.masked_fill(best.isinf(), -1)


def _as_mask(positions: Tensor, length: int) -> Tensor:
    mask = torch.zeros(len(positions), length + 1, dtype=torch.bool)
    return mask.scatter(1, positions + 1, True)[:, 1:]


def _trial_decode(samples: Samples, shape: MLAShape, kernel: MLAKernel) -> Outcome:
    lengths = [1, shape.block_size + 1, 2 * shape.block_size + shape.top_k + 5]
    short = compare_mla(samples, shape, kernel, [1, 1, 1], lengths)
    return [*short, *compare_mla(samples, shape, kernel, [1], [SPLIT_KV_LEN])]


def _trial_prefill(samples: Samples, shape: MLAShape, kernel: PrefillKernel) -> Outcome:
    """Run two requests that share a piece, and one that takes three."""
    block = shape.block_size
    return compare_prefill(samples, shape, kernel, [3, 4, 20], [3, 9, 2 * block + 29], block)


def _trial_any_batch(samples: Samples, shape: MLAShape, kernel: MLAKernel) -> Outcome:
    return compare_mla(samples, shape, kernel, [1, 3, 9], [7, 3, 2 * shape.top_k + 9])


def _trial_sparse(samples: Samples, shape: MLAShape, kernel: MLAKernel) -> Outcome:
    """Run a long decode alone as well, as this kernel also serves steps of decodes."""
    mixed = _trial_any_batch(samples, shape, kernel)
    return [*mixed, *compare_mla(samples, shape, kernel, [1], [SPLIT_KV_LEN])]


def _trial_selection(samples: Samples, shape: IndexerShape, kernel: SelectKernel) -> Outcome:
    return compare_selection(samples, shape, kernel, [1, 3, 9], [7, 3, 2 * shape.top_k + 9])


def _native(resolver: Resolver, shape: MLAShape) -> MLAKernel:
    return NativeMLA(resolver.device, shape)


def _dense(model: SampleModel) -> MLAShape | None:
    return None if model.indexer else model.mla


def _int8(model: SampleModel) -> MLAShape | None:
    return model.mla and model.mla._replace(int8_cache=True)


def _prefill_shape(model: SampleModel) -> MLAShape | None:
    return model.mla and model.mla._replace(top_k=0, int8_cache=model.int8_cache)


# One query token a row of the batch.
MLA_DECODE = MLAOp(role="latent_decode", native=_native, trial=_trial_decode, selftest_shape=_dense)
# The same over int8 latents, dense or sparse.
INT8_MLA_DECODE = MLAOp(
    role="int8_latent_decode", native=_native, trial=_trial_decode, selftest_shape=_int8
)
# Any dense batch, over either kind of latents.
MLA_PREFILL = Op[MLAShape, PrefillKernel](
    role="latent_prefill",
    native=lambda resolver, shape: NativeMLA(resolver.device, shape).prefill,
    trial=_trial_prefill,
    selftest_shape=_prefill_shape,
    native_allows_graphs=True,
)
# Any sparse batch.
SPARSE_MLA = MLAOp(
    role="sparse_attention",
    native=_native,
    trial=_trial_sparse,
    selftest_shape=lambda model: model.mla if model.indexer else None,
)
# The same over int8 latents. A step of decodes never runs it.
INT8_MLA = MLAOp(
    role="int8_latent_attention",
    native=_native,
    trial=_trial_any_batch,
    selftest_shape=lambda model: _int8(model) if model.int8_cache else None,
    native_allows_graphs=True,
)
SELECT_TOKENS = Op[IndexerShape, SelectKernel](
    role="select_tokens",
    native=lambda resolver, shape: NativeIndexer(resolver.device, shape),
    trial=_trial_selection,
    selftest_shape=lambda model: model.indexer,
)
