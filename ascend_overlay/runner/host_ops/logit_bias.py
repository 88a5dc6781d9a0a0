"""Applies the sampling parameters `allowed_token_ids`, `logit_bias` and `min_tokens`."""

from typing import NamedTuple

import numpy as np
import torch

from ascend_overlay.runner.host_ops.ragged import flatten


class _Entries(NamedTuple):
    """Holds token ids from per-request lists, each with its row of logits and its list index."""

    rows: np.ndarray
    columns: np.ndarray
    tokens: np.ndarray


def apply_logit_bias_cpu(
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    positions: torch.Tensor,
    num_allowed_token_ids: torch.Tensor,
    allowed_token_ids: torch.Tensor,
    num_logit_bias: torch.Tensor,
    logit_bias_token_ids: torch.Tensor,
    logit_bias: torch.Tensor,
    min_lens: torch.Tensor,
    num_stop_token_ids: torch.Tensor,
    restore_when_all_masked: torch.Tensor,
    stop_token_ids: torch.Tensor,
    check_all_masked_rows: bool,
) -> None:
    """Keep the allowed tokens, add biases and mask early stops, in place on float32 logits."""
    scores = logits.numpy()
    states = expanded_idx_mapping.numpy()
    live = states >= 0

    def listed(token_ids: torch.Tensor, counts: torch.Tensor, applies: np.ndarray) -> _Entries:
        rows, columns = flatten(np.where(applies, counts.numpy()[states], 0))
        tokens = token_ids.numpy()[states[rows], columns]
        # These ids come from clients: one with no logit must not bring down the batch.
        known = (tokens >= 0) & (tokens < scores.shape[1])
        return _Entries(rows[known], columns[known], tokens[known])

    allowed = listed(allowed_token_ids, num_allowed_token_ids, live)
    kept = scores[allowed.rows, allowed.tokens]
    scores[live & (num_allowed_token_ids.numpy()[states] > 0)] = -np.inf
    scores[allowed.rows, allowed.tokens] = kept

    biased = listed(logit_bias_token_ids, num_logit_bias, live)
    biases = logit_bias.numpy()[states[biased.rows], biased.columns]
    np.add.at(scores, (biased.rows, biased.tokens), biases)

    too_short = live & (positions.numpy()[: len(states)] + 1 < min_lens.numpy()[states])
    may_restore = (restore_when_all_masked.numpy()[states] != 0) & check_all_masked_rows
    _forbid_stops(scores, listed(stop_token_ids, num_stop_token_ids, too_short), may_restore)


def _forbid_stops(scores: np.ndarray, stops: _Entries, may_restore: np.ndarray) -> None:
    """Mask the stop tokens, except in rows that `may_restore` and would have no token left."""
    before = scores[stops.rows, stops.tokens]
    scores[stops.rows, stops.tokens] = -np.inf
    # A finished grammar permits nothing but a stop token, and then it outranks `min_tokens`.
    restorable = may_restore[stops.rows] & np.isfinite(before)
    suspects = np.unique(stops.rows[restorable])
    emptied = suspects[(scores[suspects] == -np.inf).all(axis=1)]
    restore = restorable & np.isin(stops.rows, emptied)
    scores[stops.rows[restore], stops.tokens[restore]] = before[restore]
