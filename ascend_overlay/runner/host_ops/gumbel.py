"""Samples by the Gumbel-max trick: the argmax of logit plus noise follows the softmax."""

from functools import lru_cache

import numpy as np
import torch

from ascend_overlay.runner.sample import noise

# Drafts take their noise from far-off positions, so that verification is independent of them.
_DRAFT_POSITION_OFFSET = 1 << 30
# Noise takes about twenty passes, so it is computed in tiles that stay in the processor's cache.
_TILE_LOGITS = 1 << 17


def gumbel_sample_cpu(
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    seeds: torch.Tensor,
    positions: torch.Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> torch.Tensor:
    """Sample one token for each row of logits, without changing them.

    A row is greedy if its temperature is zero or it is mapped below zero. NaN counts as -inf,
    a tie goes to the lowest id, and so a row with nothing to choose gives token 0.
    """
    values = logits.detach().float().numpy()
    states = expanded_idx_mapping.numpy()
    temperatures = np.where(states >= 0, temperature.numpy()[states], 0)
    rows = np.flatnonzero(temperatures)
    if len(rows) == 0:
        return torch.from_numpy(_argmax(values))

    sampled = np.empty(len(states), dtype=np.int64)
    greedy = np.flatnonzero(temperatures == 0)
    sampled[greedy] = _argmax(values[greedy])

    offset = _DRAFT_POSITION_OFFSET if is_drafting else 0
    keys = noise.row_keys(seeds.numpy()[states[rows]], positions.numpy()[rows] + offset)
    tile_rows = max(1, _TILE_LOGITS // logits.shape[1])
    for start in range(0, len(rows), tile_rows):
        tile = slice(start, start + tile_rows)
        scores = values[rows[tile]]
        if apply_temperature:
            scores /= temperatures[rows[tile], None]
        sampled[rows[tile]] = _draw(scores, keys[tile], use_fp64)
    return torch.from_numpy(sampled)


def _argmax(scores: np.ndarray) -> np.ndarray:
    """Return each row's argmax, with NaN counted as -inf."""
    best = scores.argmax(axis=1)
    # numpy ranks NaN first, so the winners alone show which rows hold one.
    has_nan = np.isnan(scores[np.arange(len(scores)), best])
    if has_nan.any():
        best[has_nan] = np.fmax(scores[has_nan], -np.inf).argmax(axis=1)
    return best


@lru_cache(maxsize=4)
def _scrambled_vocabulary(size: int) -> np.ndarray:
    return noise.scramble(np.arange(size))


def _draw(scores: np.ndarray, keys: np.ndarray, use_fp64: bool) -> np.ndarray:
    """Return each row's argmax of score plus Gumbel noise."""
    vocabulary = _scrambled_vocabulary(scores.shape[1])
    candidates = _candidates(scores, noise.SPREAD_64 if use_fp64 else noise.SPREAD_32)
    if candidates is not None:
        scores, vocabulary = scores[:, candidates], vocabulary[candidates]
    noisy = noise.gumbel_noise(keys, vocabulary, use_fp64)
    noisy += scores
    best = _argmax(noisy)
    return best if candidates is None else candidates[best]


def _candidates(scores: np.ndarray, spread: float) -> np.ndarray | None:
    """Return the tokens that some noise could make win, or None if that would save no time.

    After top-k, top-p or a grammar these are few. Leaving out the rest changes no result.
    """
    peaks = np.fmax.reduce(scores, axis=1, keepdims=True)
    # A sum rounds to the spacing of floats at the peak, so a distant token could tie with it.
    if not (np.abs(peaks) < 2.0**16).all():
        return None
    in_reach = (scores >= peaks - spread).any(axis=0)
    if np.count_nonzero(in_reach) > len(in_reach) // 4:
        return None
    return np.flatnonzero(in_reach)
