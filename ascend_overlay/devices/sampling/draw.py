"""Draws a token from each row of weights, by an exponential race.

The token with the largest weight divided by exponential noise wins. That is the Gumbel-max trick.
The noise belongs to a token id, so a slight change in the logits seldom changes the result, as it
would in a search of cumulative sums.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.math_utils import cdiv

NUM_OFFSETS = 3  # into the table of noise, for each draw
_FANOUT = 64
_UNIFORM_BITS = 22  # float32 adds three such numbers exactly
_LEAST_NOISE = 2.0 ** -(_UNIFORM_BITS + 1)
_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def _split_mix(states: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the output of the generator SplitMix64, so many steps after each uint64 state."""
    bits = states + steps.astype(np.uint64) * _GOLDEN_GAMMA
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def noise_table(vocab_size: int) -> np.ndarray:
    """Return the uniform numbers from which all noise is made. They are the same in every run."""
    steps = np.arange(1, 2**16 + max(vocab_size, sum(_fanouts(vocab_size))))
    bits = _split_mix(np.zeros(1, np.uint64), steps) >> np.uint64(64 - _UNIFORM_BITS)
    return bits.astype(np.float32) * np.float32(2.0**-_UNIFORM_BITS)


def noise_offsets(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Hash each int64 seed and its position to 16-bit offsets, as [rows, NUM_OFFSETS]."""
    bits = _split_mix(_split_mix(seeds.view(np.uint64), np.ones(1)), positions)
    return bits.view(np.uint16).reshape(len(seeds), -1)[:, :NUM_OFFSETS]


def exponential_noise(table: Tensor, offsets: Tensor, ids: Tensor) -> Tensor:
    """Return [rows, n] of noise, for int32 `ids` of that shape or of [1, n].

    The sum of uniform numbers, modulo 1, is uniform too. So the three offsets give 2**48 rows of
    noise from a small table, and the card needs no hash of its own.
    """
    places = offsets.int()[:, :, None] + ids[:, None, :]
    total = table.index_select(0, places.flatten()).view(places.shape).sum(1)
    uniform = total - total.floor() + _LEAST_NOISE
    return uniform.log_().neg_().clamp_(min=_LEAST_NOISE)


def bounded(indices: Tensor, size: int) -> Tensor:
    """Return indices as int32, and below `size`.

    What a card's argmax or topk makes of a NaN is unknown, and an index out of range would end
    every request.
    """
    return indices.int().clamp_(0, size - 1)


def take(matrix: Tensor, columns: Tensor) -> Tensor:
    """Gather int32 columns from each row of a matrix, or whole vectors from [rows, n, width]."""
    rows, size, *inner = matrix.shape
    starts = torch.arange(0, rows * size, size, dtype=torch.int32, device=matrix.device)
    places = (columns + starts[:, None]).flatten()
    return matrix.flatten(0, 1).index_select(0, places).view(*columns.shape, *inner)


def race(weights: Tensor, noise: Tensor) -> Tensor:
    """Return the column that wins in each row, as int32 [rows, 1]."""
    return bounded((weights / noise).argmax(-1, keepdim=True), weights.shape[1])


def race_in_levels(weights: Tensor, table: Tensor, offsets: Tensor) -> Tensor:
    """Draw from a whole vocabulary: among ranges of 4,096 tokens, ranges of 64, and single tokens.

    That is exact too, and takes noise for some 170 ranges, not for each token.
    """
    rows, vocab_size = weights.shape
    fanouts = _fanouts(vocab_size)
    ids = torch.arange(sum(fanouts), dtype=torch.int32, device=weights.device)
    noises = exponential_noise(table, offsets, ids[None]).split(fanouts, dim=1)
    weights = functional.pad(weights, (0, -vocab_size % _FANOUT**2))
    token: Tensor | int = 0
    for fanout, noise in zip(fanouts[:-1], noises, strict=False):
        ranges = weights.view(rows, fanout, -1)
        winner = race(ranges.sum(-1), noise)
        weights, token = take(ranges, winner)[:, 0], (winner + token) * _FANOUT
    return bounded(race(weights, noises[-1]) + token, vocab_size)


def _fanouts(vocab_size: int) -> list[int]:
    return [cdiv(vocab_size, _FANOUT**2), _FANOUT, _FANOUT]
