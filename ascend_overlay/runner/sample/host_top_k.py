"""Applies top-k and top-p on the host without sorting the vocabulary, where top-k is small."""

from collections.abc import Callable

import torch
from torch import Tensor

# vLLM's function: logits [rows, n], and k and p by row -> the logits, with -inf for those dropped.
Filter = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]

_ROOM_FOR_TIES = 32  # vLLM keeps all tokens that tie with the k-th
_LEAST_GAIN = 8  # the vocabulary must be so many times larger than the candidates


def filter_candidates(apply: Filter, logits: Tensor, k: Tensor | None, p: Tensor | None) -> Tensor:
    """Do what `apply` does, but give it only the largest logits of rows with a small top-k."""
    if k is None:
        return apply(logits, k, p)
    vocab_size = logits.shape[1]
    is_left = k < vocab_size if p is None else (k < vocab_size) | (p < 1)
    rows = (k + _ROOM_FOR_TIES <= vocab_size // _LEAST_GAIN).nonzero()[:, 0]
    if len(rows):
        short = logits if len(rows) == len(logits) else logits[rows]
        ranked, ids = short.topk(int(k[rows].max()) + _ROOM_FOR_TIES)
        kept = apply(ranked.clone(), k[rows], None if p is None else p[rows])
        # Where top-p cuts among equal logits, the order of vLLM's unstable sort decides.
        is_dropped = kept == -torch.inf
        least = ranked.masked_fill(is_dropped, torch.inf).amin(-1, keepdim=True)
        is_clear = is_dropped[:, -1] & ~(is_dropped & (ranked == least)).any(-1)
        rows = rows[is_clear]
        logits.index_fill_(0, rows, -torch.inf)[rows[:, None], ids[is_clear]] = kept[is_clear]
        is_left[rows] = False
    if is_left.all():
        return apply(logits, k, p)
    if is_left.any():
        logits[is_left] = apply(logits[is_left], k[is_left], None if p is None else p[is_left])
    return logits
