"""Defines the weights with which tokens are drawn, after top-k and top-p."""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_overlay.devices.op import Op, Outcome
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.devices.shapes import RowShape

# float32 logits [T, N], int32 k [T] from 1 to N, and float32 p [T] -> [T, N], in proportion to each
# token's chance. Tokens that tie with the k-th stay. Where p cuts among equals, the last ones stay.
TopKTopPKernel = Callable[[Tensor, Tensor, Tensor], Tensor]
_SELFTEST_WIDTH = 32_000


def native_top_k_top_p(logits: Tensor, k: Tensor, p: Tensor) -> Tensor:
    """Find each row's threshold in its sorted logits, so that nothing is scattered back.

    It compares logits, as two that differ can round to the same weight.
    """
    width, least, p = logits.shape[1], torch.finfo(logits.dtype).min, p[:, None]
    ranked = logits.topk(width).values
    is_cut = ranked < ranked.gather(1, k[:, None].long() - 1)
    chances = ranked.masked_fill_(is_cut, least).softmax(-1)
    # A token stays while those ahead of it weigh less than p. Rounding may take a sum past 1.
    is_cut = is_cut | (chances.cumsum(-1).sub_(chances) >= p.masked_fill(p >= 1, 2))
    num_cut = is_cut.float().sum(-1, keepdim=True)
    edge = ranked.gather(1, (width - 1 - num_cut).clamp_(min=0).long())

    # Ties are common in 16-bit logits. As in vLLM, only as many stay as are needed.
    is_below, is_tied = logits < edge, logits == edge
    num_ties_cut = num_cut - is_below.float().sum(-1, keepdim=True)
    is_cut = is_below | (is_tied & (is_tied.float().cumsum(-1) <= num_ties_cut))
    return logits.masked_fill(is_cut, least).softmax(-1)


def _reference(logits: Tensor, k: int, p: float) -> Tensor:
    """Return one row's chances."""
    ranked, order = logits.double().sort(stable=True)
    chances = ranked.masked_fill(ranked < ranked[-k], -torch.inf).softmax(0)
    chances[chances.cumsum(0) <= 1 - p] = 0
    return (chances / chances.sum()).scatter(0, order, chances / chances.sum()).float()


def _trial(samples: Samples, shape: RowShape, kernel: TopKTopPKernel) -> Outcome:
    """Try each filter alone and both, on a few likely tokens of which every three are equal."""
    width = shape.width
    limits = [(5, 1.0), (width, 0.62), (20, 0.45), (width, 1.0), (width - 1, 0.9)]
    limits = [(max(1, min(k, width)), p) for k, p in limits]
    logits = torch.full((len(limits), width), -30.0)
    logits[:, ::2] = torch.finfo(torch.float32).min  # as barred tokens are
    for row in logits:
        likely = [*samples.permutation(width - 1)[:29].tolist(), width - 1]
        row[likely] = torch.arange(len(likely)) // 3 / 4
    k, p = (samples.move(torch.tensor(values)) for values in zip(*limits, strict=True))
    weights = kernel(samples.put(logits), k.int(), p).cpu()
    expected = [_reference(row, *limit) for row, limit in zip(logits, limits, strict=True)]
    return [(weights / weights.sum(-1, keepdim=True), torch.stack(expected))]


TOP_K_TOP_P = Op[RowShape, TopKTopPKernel](
    role="top_k_top_p",
    native=lambda resolver, shape: native_top_k_top_p,
    trial=_trial,
    selftest_shape=lambda model: RowShape(torch.float32, _SELFTEST_WIDTH),
    native_allows_graphs=True,
    optional=True,  # the sampler's own trial covers plain torch
)
