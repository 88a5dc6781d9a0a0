"""Defines MLA over its compressed cache, and the indexer that makes it sparse."""

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.kernels import MLAInputs, MLAKernel, SelectKernel
from ascend_overlay.devices.native.mla import NativeIndexer, NativeMLA
from ascend_overlay.devices.op import Op, Outcome, Resolver
from ascend_overlay.devices.ops.samples import Samples, attend, visible
from ascend_overlay.devices.shapes import IndexerShape, MLAShape, SampleModel

MLAOp = Op[MLAShape, MLAKernel]


def compare_mla(
    samples: Samples,
    shape: MLAShape,
    kernel: MLAKernel,
    query_lens: list[int],
    context_lens: list[int],
    *,
    sparse: bool = False,
    int8: bool = False,
) -> Outcome:
    """Run one batch over a compressed cache. Return a pair for each request."""
    sizes = [shape.rank, shape.rope_size]
    batch, num_blocks, slots, new = samples.scatter(query_lens, context_lens, shape.block_size)
    query = samples.random(len(new), shape.num_heads, sum(sizes))
    key = samples.random(len(slots), 1, sum(sizes))
    scale = 1.5 * sum(sizes) ** -0.5
    where = num_blocks, shape.block_size, slots
    cache = [samples.cached(*where, rows) for rows in key.split(sizes, -1)]
    latent_scale = selected = None
    if int8:
        cache[0], latent_scale = samples.cached_in_int8(*where, key[..., : shape.rank])
    seen = list(map(visible, query_lens, context_lens))
    if sparse:
        picks = [_best(samples.random(*mask.shape), mask, shape.top_k)[1] for mask in seen]
        seen = [_as_mask(pick, length) for pick, length in zip(picks, context_lens, strict=True)]
        selected = samples.move(torch.cat(picks).int())
    latent, rope = map(samples.put, query.split(sizes, -1))
    found = kernel(batch)(MLAInputs(latent, rope, cache, scale, selected, latent_scale))
    requests = zip(query.split(query_lens), key.split(context_lens), seen, strict=True)
    expected = (attend(q * scale, k, k[..., : shape.rank], mask) for q, k, mask in requests)
    return list(zip(found.split(query_lens), expected, strict=True))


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
    block = shape.block_size
    return compare_mla(samples, shape, kernel, [1, 1, 1], [1, block + 1, 2 * block + 5])


def _trial_prefill(samples: Samples, shape: MLAShape, kernel: MLAKernel) -> Outcome:
    return compare_mla(samples, shape, kernel, [3, 20], [3, shape.block_size + 29])


def _trial_sparse(samples: Samples, shape: MLAShape, kernel: MLAKernel) -> Outcome:
    return compare_mla(samples, shape, kernel, [1, 3, 9], [7, 3, 2 * shape.top_k + 9], sparse=True)


def _trial_int8(samples: Samples, shape: MLAShape, kernel: MLAKernel) -> Outcome:
    return compare_mla(samples, shape, kernel, [1, 9], [5, shape.block_size + 30], int8=True)


def _trial_selection(samples: Samples, shape: IndexerShape, kernel: SelectKernel) -> Outcome:
    return compare_selection(samples, shape, kernel, [1, 3, 9], [7, 3, 2 * shape.top_k + 9])


def _native(resolver: Resolver, shape: MLAShape) -> MLAKernel:
    return NativeMLA(resolver.device, shape)


def _dense(model: SampleModel) -> MLAShape | None:
    return None if model.indexer else model.mla


# One query token a row of the batch. The others take any batch.
MLA_DECODE = MLAOp(role="latent_decode", native=_native, trial=_trial_decode, selftest_shape=_dense)
MLA_PREFILL = MLAOp(
    role="latent_prefill", native=_native, trial=_trial_prefill, selftest_shape=_dense
)
SPARSE_MLA = MLAOp(
    role="sparse_attention",
    native=_native,
    trial=_trial_sparse,
    selftest_shape=lambda model: model.mla if model.indexer else None,
)
# Over int8 latents, dense or sparse.
INT8_MLA = MLAOp(
    role="int8_latent_attention",
    native=_native,
    trial=_trial_int8,
    selftest_shape=lambda model: model.mla if model.int8_cache else None,
)
SELECT_TOKENS = Op[IndexerShape, SelectKernel](
    role="select_tokens",
    native=lambda resolver, shape: NativeIndexer(resolver.device, shape),
    trial=_trial_selection,
    selftest_shape=lambda model: model.indexer,
)
