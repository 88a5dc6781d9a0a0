"""Chooses tokens where the logits are, in plain torch, with no wait for the host.

A draw is a race: the largest weight times luck wins, where luck is e to the power of Gumbel noise.
The race is run in three rounds, among stretches of 4,096 tokens, of 64, and single ones. That is
exact too, and takes some 170 numbers from the host for each request, not one for each token. A
slight change in the logits seldom changes a winner, as it would in a search of cumulative sums.
"""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_FANOUT = 64
MAX_SHORT_TOP_K = 128
# The first columns of the settings. The luck follows.
TEMPERATURE, TOP_K, TOP_P, MIN_P, NOISE = range(5)
_NO_LIMIT = 2.0  # for top-p: rounding may take a sum of weights past 1
_LEAST_TOP_P = 1e-9  # less could round to 0, and leave no token


class SamplingMode(IntEnum):
    """What a batch needs. Each gives the same token as those before it, where they suffice."""

    GREEDY = 0
    DRAW = 1
    RANK_FEW = 2  # each request that is filtered has a top-k of at most MAX_SHORT_TOP_K
    RANK_ALL = 3


def noise_size(vocabulary: int) -> int:
    return sum(_fanouts(vocabulary))


def pack_settings(
    temperature: np.ndarray,
    top_k: np.ndarray,
    top_p: np.ndarray,
    min_p: np.ndarray,
    exp_noise: np.ndarray,
) -> np.ndarray:
    """A row for each request. A top-k of 0 is none."""
    limit = np.where(top_p < 1, np.maximum(top_p, _LEAST_TOP_P), _NO_LIMIT)
    return np.column_stack((temperature, top_k, limit, min_p, exp_noise)).astype(
        np.float32, copy=False
    )


def mode_for(settings: np.ndarray) -> SamplingMode:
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


def choose(logits: Tensor, settings: Tensor | None, work: SamplingMode) -> Tensor:
    """[rows, 1] of token ids, from float32 logits."""
    best = logits.argmax(-1, keepdim=True)
    if settings is None or work is SamplingMode.GREEDY:
        return best
    temperature = settings[:, TEMPERATURE, None]
    is_greedy = temperature == 0
    weights = (logits / temperature.masked_fill(is_greedy, 1)).softmax(-1)
    if work is not SamplingMode.DRAW:
        count = logits.shape[1] if work is SamplingMode.RANK_ALL else MAX_SHORT_TOP_K
        weights = _filter(weights, settings, min(count, logits.shape[1]))
    return torch.where(is_greedy, best, _hierarchical_argmax(weights, settings[:, NOISE:]))


def report(
    logits: Tensor, max_abs: Tensor, chosen: Tensor, top: int | None, normalize: bool
) -> Tensor:
    """All that the host needs, as one float32 matrix for one copy. Ids below 2**24 are exact.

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
    """Min-p, top-k and top-p, in vLLM's order. Only the `count` largest weights are ranked."""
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
    rows, fanouts = len(weights), _fanouts(weights.shape[1])
    weights = functional.pad(weights, (0, -weights.shape[1] % _FANOUT**2))
    token = torch.zeros_like(weights[:, :1])  # float32, as what int64 a 310P has is unknown
    for fanout, share in zip(fanouts, exp_noise.split(fanouts, dim=1), strict=True):
        stretches = weights.view(rows, fanout, -1)
        winner = (stretches.sum(-1) * share).argmax(-1, keepdim=True)
        weights = stretches.gather(1, winner[..., None].expand(-1, -1, stretches.shape[2]))
        token = token * fanout + winner.float()
    return token.long()


def _fanouts(vocabulary: int) -> list[int]:
    return [-(-vocabulary // _FANOUT**2), _FANOUT, _FANOUT]
