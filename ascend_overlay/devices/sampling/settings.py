"""Lays out the row of float32 settings that the host gives the card for each row of logits."""

from enum import IntEnum

import numpy as np

from ascend_overlay.devices.sampling.draw import NUM_OFFSETS

NUM_CANDIDATES = 128
# vLLM keeps all tokens that tie with the k-th, which is common in 16 bits. They get the other half.
MAX_SHORT_TOP_K = NUM_CANDIDATES // 2
NO_TOKEN = -1
_NO_MIN_P = -1e30
_LEAST_TOP_P = 1e-9  # less could round to 0, and leave no token

(
    SLOT,  # the request's row in the tables that last between steps
    METHOD,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    LOG_MIN_P,
    REPETITION_PENALTY,
    FREQUENCY_PENALTY,
    PRESENCE_PENALTY,
    ALLOWED_MASK,  # a row of the bit masks. Row 0 allows every token.
    GRAMMAR_MASK,
    NAMES_LOGPROBS,  # 1 if the request has `logprob_token_ids`
    NUM_DRAFTS,  # of its request's, that come before this row's token
    NOISE,  # the first of its offsets
) = range(14)
# The token that must come next, or NO_TOKEN. A column follows for each trigger, with what to add to
# this one if the request's newest token is that trigger.
FORCED = NOISE + NUM_OFFSETS


class Method(IntEnum):
    """Says how a row's token is chosen. That depends on its request alone."""

    GREEDY = 0
    FROM_CANDIDATES = 1
    FROM_VOCABULARY = 2


def neutral_settings(rows: int, spare_slot: int, vocab_size: int, num_triggers: int) -> np.ndarray:
    """Return settings that take the argmax of the logits as they are, for no request."""
    settings = np.zeros((rows, FORCED + 1 + num_triggers), np.float32)
    settings[:, [TEMPERATURE, TOP_P, REPETITION_PENALTY]] = 1
    settings[:, [SLOT, TOP_K, LOG_MIN_P, FORCED]] = spare_slot, vocab_size, _NO_MIN_P, NO_TOKEN
    return settings


def set_random(row: np.ndarray, temperature: float, top_k: int, top_p: float, min_p: float) -> None:
    """Make a row draw at random. No top-k is given as the vocabulary's size."""
    row[METHOD] = Method.FROM_CANDIDATES if top_k <= MAX_SHORT_TOP_K else Method.FROM_VOCABULARY
    row[TEMPERATURE], row[TOP_K], row[TOP_P] = temperature, top_k, max(top_p, _LEAST_TOP_P)
    row[LOG_MIN_P] = np.log(min_p) if min_p else _NO_MIN_P
