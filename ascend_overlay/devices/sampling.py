"""Chooses tokens where the logits are, in plain torch, with no wait for the host.

It is Gumbel-max sampling: the argmax of probability times exp(Gumbel noise). The argmax is taken in
three levels, among ranges of 4,096 tokens, ranges of 64, and single tokens. That is exact too, and
takes some 170 numbers from the host for each request, not one for each token. A slight change in
the logits seldom changes the result, as it would in a search of cumulative sums.
"""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.math_utils import cdiv

_FANOUT = 64
MAX_SHORT_TOP_K = 128
# The first columns of the settings. The exponential of the noise follows.
TEMPERATURE, TOP_K, TOP_P, MIN_P, NOISE = range(5)
_NO_LIMIT = 2.0  # for top-p: rounding may take a sum of weights past 1
_LEAST_TOP_P = 1e-9  # less could round to 0, and leave no token


class SamplingMode(IntEnum):
    """Says what a batch needs. Each gives the same token as an earlier one that suffices."""

    GREEDY = 0
    DRAW = 1
    RANK_FEW = 2  # each request that is filtered has a top-k of at most MAX_SHORT_TOP_K
    RANK_ALL = 3


def noise_size(vocabulary: int) -> int:
    """Return how many numbers of noise one request's draw takes."""
    return sum(_fanouts(vocabulary))


def pack_settings(
    temperature: np.ndarray,
    top_k: np.ndarray,
    top_p: np.ndarray,
    min_p: np.ndarray,
    exp_noise: np.ndarray,
) -> np.ndarray:
    """Return a float32 row of settings for each request. A top-k of 0 is none."""
    limit = np.where(top_p < 1, np.maximum(top_p, _LEAST_TOP_P), _NO_LIMIT)
    return np.column_stack((temperature, top_k, limit, min_p, exp_noise)).astype(
        np.float32, copy=False
    )


def mode_for(settings: np.ndarray) -> SamplingMode:
    """Return the cheapest mode that serves every row of `settings`."""
    _, top_k, top_p, min_p = settings[settings[:, TEMPERATURE] > 0, :NOISE].T
    if not len(top_k):
        return SamplingMode.GREEDY
    if (top_k > MAX_SHORT_TOP_K).any() or (top_p[top_k == 0] < 1).any():
        return SamplingMode.RANK_ALL
    return SamplingMode.RANK_FEW if top_k.any() or min_p.any() else SamplingMode.DRAW


def mask_non_finite(logits: Tensor, max_abs: Tensor, limit: float) -> None:
    """Zero each row whose largest magnitude is not below `limit`.

    What a card's argmax or topk makes of a NaN is unknown, and an index out of range would end
    every request.
    """
    logits.masked_fill_(~(max_abs < limit), 0)


def choose(logits: Tensor, settings: Tensor | None, mode: SamplingMode) -> Tensor:
    """Return [rows, 1] of token ids, from float32 logits."""
    best = logits.argmax(-1, keepdim=True)
    if settings is None or mode is SamplingMode.GREEDY:
        return best
    temperature = settings[:, TEMPERATURE, None]
    is_greedy = temperature == 0
    weights = (logits / temperature.masked_fill(is_greedy, 1)).softmax(-1)
    if mode is not SamplingMode.DRAW:
        count = logits.shape[1] if mode is SamplingMode.RANK_ALL else MAX_SHORT_TOP_K
        weights = _filter(weights, settings, min(count, logits.shape[1]))
    return torch.where(is_greedy, best, _hierarchical_argmax(weights, settings[:, NOISE:]))


def report(
    logits: Tensor, max_abs: Tensor, chosen: Tensor, top: int | None, normalize: bool
) -> Tensor:
    """Pack all that the host needs into one float32 matrix. Ids below 2**24 are exact.

    A row holds `max_abs` and the chosen id. With `top`, there follow that many best ids, the score
    of each id, and the chosen one's rank.
    """
    if top is None:
        return torch.cat((max_abs, chosen.float()), dim=1)
    ids = torch.cat((chosen, logits.topk(top).indices), dim=1) if top else chosen
    scores = logits.log_softmax(-1) if normalize else logits
    rank = (logits >= logits.gather(1, chosen)).float().sum(-1, keepdim=True)
    return torch.cat((max_abs, ids.float(), scores.gather(1, ids), rank), dim=1)


def _filter(weights: Tensor, settings: Tensor, count: int) -> Tensor:
    """Apply min-p, top-k and top-p, in vLLM's order. Only the `count` largest are ranked."""
    top_k, top_p, min_p = (settings[:, column, None] for column in (TOP_K, TOP_P, MIN_P))
    ranked = weights.topk(count).values
    kth = ranked.gather(1, (top_k - 1).clamp(0, count - 1).long())
    floor = torch.maximum(kth.masked_fill(top_k == 0, 0), min_p * ranked[:, :1])
    weights = weights.masked_fill(weights < floor, 0)

    # A token stays while those ahead of it weigh less than this.
    limit = top_p * weights.sum(-1, keepdim=True)
    beyond = ranked.cumsum(-1) - ranked >= limit
    edge = ranked.masked_fill(beyond, 1).amin(-1, keepdim=True).masked_fill(top_p > 1, 0)
    above, tied = weights > edge, (weights == edge).float()
    # Ties are common in 16-bit logits. As in vLLM, only as many stay as are needed.
    tied_ahead = tied.sum(-1, keepdim=True) - tied.cumsum(-1)
    ahead = (weights * above).sum(-1, keepdim=True) + edge * tied_ahead
    return weights * (above + tied * (ahead < limit))


def _hierarchical_argmax(weights: Tensor, exp_noise: Tensor) -> Tensor:
    rows = len(weights)
    fanouts = _fanouts(weights.shape[1])
    weights = functional.pad(weights, (0, -weights.shape[1] % _FANOUT**2))
    token = torch.zeros_like(weights[:, :1])  # float32, as what int64 a 310P has is unknown
    for fanout, noise in zip(fanouts, exp_noise.split(fanouts, dim=1), strict=True):
        ranges = weights.view(rows, fanout, -1)
        winner = (ranges.sum(-1) * noise).argmax(-1, keepdim=True)
        weights = ranges.gather(1, winner[..., None].expand(-1, -1, ranges.shape[2]))
        token = token * fanout + winner.float()
    return token.long()


def _fanouts(vocabulary: int) -> list[int]:
    return [cdiv(vocabulary, _FANOUT**2), _FANOUT, _FANOUT]
