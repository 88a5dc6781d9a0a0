"""Computes Gumbel noise as a pure function of seed, position and token id.

The bits are the 32-bit MurmurHash3 of four words: the seed's low and high halves, the position
and the token id. That is the stream of vLLM's own samplers, so a seeded request draws the same
noise here as there.

It is all numpy: torch would wake its thread pool for every pass, which on a busy host costs far
more than the arithmetic.
"""

import numpy as np

# The second hash of a 64-bit draw starts from this state; the first starts from zero.
_HIGH_WORD_STATE = 0x9E3779B9
_HASHED_BYTES = 16
# The spacing of floats just below 1.
_STEP_32 = 2.0**-24
_STEP_64 = 2.0**-53

# No two draws differ by more: they lie within [-2.9, 22.9], or [-3.7, 36.8] in float64.
SPREAD_32 = 26.0
SPREAD_64 = 41.0


def _rotate(words: np.ndarray, bits: int) -> np.ndarray:
    return (words << bits) | (words >> (32 - bits))


def scramble(values: np.ndarray) -> np.ndarray:
    """Return the part of a hash round that depends only on the input: each value's low 32 bits."""
    words = values.astype(np.uint32) * np.uint32(0xCC9E2D51)
    return _rotate(_rotate(words, 15) * np.uint32(0x1B873593), 13)


def _absorb(state: np.ndarray, scrambled: np.ndarray) -> np.ndarray:
    """Mix one scrambled word into the hash state."""
    # Rotation distributes over xor, so it is done before the operands broadcast to a matrix.
    state = _rotate(state, 13) ^ scrambled
    state *= np.uint32(5)
    state += np.uint32(0xE6546B64)
    return state


def row_keys(seeds: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Return the state of both hashes after the seed and the position, as [rows, 2]."""
    state = np.array([0, _HIGH_WORD_STATE], dtype=np.uint32)
    for word in (seeds, seeds >> 32, positions):
        state = _absorb(state, scramble(word)[:, None])
    return state


def _finish(keys: np.ndarray, scrambled_tokens: np.ndarray) -> np.ndarray:
    """Mix in the token ids, and return the final hashes as [rows, tokens]."""
    bits = _absorb(keys[:, None], scrambled_tokens)
    bits ^= np.uint32(_HASHED_BYTES)
    bits ^= bits >> 16
    bits *= np.uint32(0x85EBCA6B)
    bits ^= bits >> 13
    bits *= np.uint32(0xC2B2AE35)
    bits ^= bits >> 16
    return bits


def gumbel_noise(keys: np.ndarray, scrambled_tokens: np.ndarray, use_fp64: bool) -> np.ndarray:
    """Return standard Gumbel noise as [rows, tokens], all of it finite."""
    bits = _finish(keys[:, 0], scrambled_tokens)
    if not use_fp64:
        return from_32_bits(bits)
    high = _finish(keys[:, 1], scrambled_tokens).astype(np.int64)
    return from_53_bits((high << 21) | (bits >> 11))


def from_32_bits(bits: np.ndarray) -> np.ndarray:
    """Turn 32 random bits into float32 Gumbel noise, which falls as the bits rise."""
    # A rare token wins only with a uniform draw next to 1, where float32 is coarse. So the bits
    # give the distance from 1.
    shortfall = bits.astype(np.float32)
    shortfall += 0.5
    shortfall *= 2.0**-32
    uniform = np.clip(1 - shortfall, _STEP_32, 1 - _STEP_32)
    # np.log1p is eight times slower than np.log. This rescaling, after Kahan, undoes the
    # rounding of `uniform` just as well.
    exponential = np.log(uniform)
    uniform -= 1
    exponential /= uniform
    exponential *= shortfall
    return _negated_log(exponential)


def from_53_bits(bits: np.ndarray) -> np.ndarray:
    """Turn 53 random bits into float64 Gumbel noise, which rises with the bits."""
    uniform = np.minimum((bits + 0.5) * _STEP_64, 1 - _STEP_64)
    return _negated_log(_negated_log(uniform))


def _negated_log(values: np.ndarray) -> np.ndarray:
    return np.negative(np.log(values, out=values), out=values)
