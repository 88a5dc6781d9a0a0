"""Turns `logit_bias`, `min_tokens` and bad words into edits of single logits.

The host may not know a request's newest token. So it matches all of a bad word but that token, and
leaves the card a bar with a trigger: "bar Y if the newest token is X".
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from vllm import SamplingParams

from ascend_overlay.devices.sampling.stages import ALWAYS

_FOREVER = np.iinfo(np.int32).max


class Rules(NamedTuple):
    """Holds a request's rules, as columns of a few matrices. Positions are the newest token's."""

    biased: np.ndarray  # token ids
    biases: np.ndarray
    bars: np.ndarray  # [4, n]: token, trigger, and the positions from and before which it may hold
    conditions: np.ndarray  # [3, m]: the index of a bar, and a token that must stand so far back

    @property
    def has_triggers(self) -> bool:
        return bool((self.bars[1] != ALWAYS).any())


def rules_of(params: SamplingParams, prompt_len: int, vocab_size: int) -> Rules | None:
    """Return a request's rules, if it has any. Ids without a logit are left out, as in vLLM."""
    known = range(vocab_size)
    biases = {token: bias for token, bias in (params.logit_bias or {}).items() if token in known}
    stops = params.all_stop_token_ids if params.min_tokens else ()
    bars = [(token, ALWAYS, 0, prompt_len + params.min_tokens - 1) for token in stops]
    bars = [bar for bar in bars if bar[0] in known]
    conditions = []
    for *prefix, last in params.bad_words_token_ids or ():
        # For the word A B C D: bar D if the newest is C, B is 1 back, A is 2 back, and all are
        # outputs.
        earlier = enumerate(reversed(prefix[:-1]), start=1)
        conditions += [(len(bars), token, back) for back, token in earlier]
        trigger = prefix[-1] if prefix else ALWAYS
        bars.append((last, trigger, prompt_len + len(prefix) - 1, _FOREVER))
    if not biases and not bars:
        return None
    return Rules(
        np.array(list(biases), np.int64),
        np.array(list(biases.values())).clip(min=np.finfo(np.float32).min),
        np.array(bars, np.int64).reshape(-1, 4).T,
        np.array(conditions, np.int64).reshape(-1, 3).T,
    )


class BatchRules:
    """Holds the rules of a batch's rows together, so that a step needs no loop over requests."""

    def __init__(
        self, rules: Sequence[Rules], rows: np.ndarray, slots: np.ndarray, vocab_size: int
    ) -> None:
        """`rules` belong to `rows`. `slots` has an entry for every row of the batch."""
        biased, biases, bars, conditions = (
            np.concatenate(parts, axis=-1) for parts in zip(*rules, strict=True)
        )
        self.biased_places = rows.repeat([len(each.biased) for each in rules]) * vocab_size + biased
        self.biases = biases

        num_bars = np.array([each.bars.shape[1] for each in rules])
        self._rows = rows.repeat(num_bars)
        tokens, triggers, self._from, self._before = bars
        self._bars = np.stack((self._rows * vocab_size + tokens, slots[self._rows], triggers))

        first_bars = (num_bars.cumsum() - num_bars).repeat([x.conditions.shape[1] for x in rules])
        indices, self._tokens, self._back = conditions
        self._conditional = indices + first_bars

    def bars(self, positions: np.ndarray, history: np.ndarray, may_stop: list[int]) -> np.ndarray:
        """Return the bars that may hold in this step, as `Stages.apply_bars` takes them.

        `history` has each slot's tokens. The rows of `may_stop` are freed from `min_tokens`.
        """
        newest = positions[self._rows]
        may_hold = (self._from <= newest) & (newest < self._before)
        if may_stop:
            may_hold &= (self._before == _FOREVER) | ~np.isin(self._rows, may_stop)
        if len(bars := self._conditional):
            found = history[self._bars[1, bars], np.maximum(newest[bars] - self._back, 0)]
            may_hold[bars[found != self._tokens]] = False
        return self._bars[:, may_hold]
