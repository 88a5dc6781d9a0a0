"""Gumbel noise as a pure function of seed, position and token id.

The bits are the 32-bit MurmurHash3 of four words: the seed's low and high halves, the position
and the token id. That is the stream of vLLM's own samplers, so a seeded request draws the same
noise here as there.
"""

import numpy as np
import torch

# The second hash of a 64-bit draw starts from this state; the first starts from zero.
_HIGH_WORD_STATE = 0x9E3779B9
_HASHED_BYTES = 16
_BELOW_ONE_32 = 1 - 2.0**-24
_BELOW_ONE_64 = 1 - 2.0**-53

# No two draws differ by more: they lie within [-2.9, 22.9], or [-3.7, 36.8] in float64.
SPREAD_32 = 26.0
SPREAD_64 = 41.0


def _rotate(words: np.ndarray, bits: int) -> np.ndarray:
    return (words << bits) | (words >> (32 - bits))


def scramble(values: np.ndarray) -> np.ndarray:
    """The half of a hash round that depends on the input word alone, here the low 32 bits."""
    words = values.astype(np.uint32) * np.uint32(0xCC9E2D51)
    return _rotate(_rotate(words, 15) * np.uint32(0x1B873593), 13)


def _absorb(state: np.ndarray, scrambled: np.ndarray) -> np.ndarray:
    # Rotation distributes over xor, so it is done before the operands broadcast to a matrix.
    state = _rotate(state, 13) ^ scrambled
    state *= np.uint32(5)
    state += np.uint32(0xE6546B64)
    return state


def row_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """[rows, 2]: the state of both hashes once they have taken in all but the token id."""
    state = np.array([0, _HIGH_WORD_STATE], dtype=np.uint32)
    for word in (seeds, seeds >> 32, positions):
        state = _absorb(state, scramble(word)[:, None])
    return state


def _finish(keys: np.ndarray, scrambled_tokens: np.ndarray) -> np.ndarray:
    bits = _absorb(keys[:, None], scrambled_tokens)
    bits ^= np.uint32(_HASHED_BYTES)
    bits ^= bits >> 16
    bits *= np.uint32(0x85EBCA6B)
    bits ^= bits >> 13
    bits *= np.uint32(0xC2B2AE35)
    bits ^= bits >> 16
    return bits


def gumbel_noise(keys: np.ndarray, scrambled_tokens: np.ndarray, use_fp64: bool) -> np.ndarray:
    """[rows, tokens] of standard Gumbel noise, all of it finite."""
    # The logarithms are torch's because numpy has no vector code for them on Arm hosts.
    bits = _finish(keys[:, 0], scrambled_tokens)
    if use_fp64:
        high = _finish(keys[:, 1], scrambled_tokens).astype(np.int64)
        uniform = torch.from_numpy(((high << 21) | (bits >> 11)) + 0.5).mul_(2.0**-53)
        log_uniform = uniform.clamp_(max=_BELOW_ONE_64).log_()
    else:
        # A rare token wins only with a draw next to 1, where float32 is coarse. So the bits give
        # the distance from 1, and log1p keeps its precision.
        shortfall = torch.from_numpy(bits.astype(np.float32)).add_(0.5).mul_(-(2.0**-32))
        log_uniform = shortfall.clamp_(min=-_BELOW_ONE_32).log1p_()
    return log_uniform.neg_().log_().neg_().numpy()
