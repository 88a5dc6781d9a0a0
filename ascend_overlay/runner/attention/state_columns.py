"""Says in which column of its block table a request's recurrent state is, after each token.

A state is in the block of its last token. So with prefix caching it moves on at each block
boundary, and leaves a checkpoint behind.

With K drafts, vLLM gives a request K spare blocks after that one. A step that verifies drafts
leaves each earlier token's state in one of them. To roll back, the next step then reads the state
of the last accepted token where it is, and nothing is copied.
"""

import numpy as np


def state_columns(lengths: np.ndarray, ends: np.ndarray, block_size: int) -> np.ndarray:
    """Return where a step that ran up to `ends` tokens left the state after `lengths` tokens.

    With blocks of 16, a step up to 18 leaves the states after 15, 16, 17 and 18 tokens in columns
    4, 0, 2 and 1. That after 16 is a checkpoint. If its token is rejected, a later step writes it
    again before vLLM takes the block for full.
    """
    later = np.where(lengths % block_size, ends - lengths, 0)
    return (np.where(later, ends, lengths) - 1).clip(min=0) // block_size + later


def token_columns(
    starts: np.ndarray, ends: np.ndarray, is_padded: np.ndarray, most: int, block_size: int
) -> np.ndarray:
    """Return, as [requests, `most`], where a step leaves the state after each of its first tokens.

    vLLM may pad a prompt's last token with drafts that are never accepted. A connector may then
    send that token's state, so it goes to its usual block, and the others to the spare ones.
    """
    starts, ends, places = starts[:, None], ends[:, None], np.arange(most)
    verified = state_columns(np.minimum(starts + 1 + places, ends), ends, block_size)
    padded = np.where(places, ends - 1, starts) // block_size + places
    return np.where(is_padded[:, None], padded, verified)
