"""Decides which token a thinking budget forces next, without knowing the newest token.

Only a few values of that token can matter: the triggers. So the host works out each case, and the
card picks one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ascend_overlay.devices.sampling.settings import NO_TOKEN

_NOWHERE = -1
_ANY_OTHER = -2  # stands for a token that is in no marker


class Markers(NamedTuple):
    """Holds the token ids that start and end thinking."""

    start: Sequence[int]
    natural_end: Sequence[int]  # as the model writes it
    forced_end: Sequence[int]

    @property
    def triggers(self) -> list[int]:
        return sorted({self.start[-1], self.natural_end[-1], *self.forced_end[:-1]})


class ThinkingBudgets:
    """Follows where each request last started and ended thinking."""

    def __init__(self, markers: Markers, history: np.ndarray) -> None:
        """`history` has each slot's tokens, of which the newest may be a placeholder."""
        self.markers, self._history = markers, history
        self._cases = np.array([_ANY_OTHER, *markers.triggers])
        self._back = np.arange(max(map(len, markers)), 0, -1)
        self._budgets = np.zeros(len(history), np.int64)
        self._last_start, self._last_end = np.zeros((2, len(history)), np.int64)

    def add(self, slot: int, budget: int, num_tokens: int) -> None:
        """Take in a request that comes with so many tokens."""
        self._budgets[slot] = min(budget, np.iinfo(np.int32).max)
        tokens = self._history[slot, : num_tokens - 1]
        self._last_start[slot] = _last_match(tokens, self.markers.start)
        self._last_end[slot] = _last_match(tokens, self.markers.natural_end)

    def forced(self, slots: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the settings from FORCED on, given the newest tokens' positions.

        It must be called for each token that a request draws.
        """
        places = positions[:, None] - self._back
        known = np.where(places < 0, _ANY_OTHER, self._history[slots[:, None], places.clip(0)])
        lengths = positions[:, None] + 1

        def ends_with(marker: Sequence[int]) -> np.ndarray:
            """Return whether the tokens end with the marker, as [rows, cases]."""
            return _ends_with(known, marker[:-1])[:, None] & (self._cases == marker[-1])

        def last(marker: Sequence[int], by_slot: np.ndarray) -> np.ndarray:
            just_known = _ends_with(known, marker)
            by_slot[slots[just_known]] = positions[just_known] - len(marker)
            return np.where(ends_with(marker), lengths - len(marker), by_slot[slots, None])

        start = last(self.markers.start, self._last_start)
        is_thinking = start > last(self.markers.natural_end, self._last_end)
        is_spent = lengths - start - len(self.markers.start) >= self._budgets[slots, None]
        tokens = np.full(start.shape, NO_TOKEN)
        if (must_end := is_thinking & is_spent).any():
            end = self.markers.forced_end
            tokens[must_end] = end[0]
            for done in range(1, len(end)):
                tokens[must_end & ends_with(end[:done])] = end[done]
            tokens[:, 1:] -= tokens[:, :1].copy()
        else:
            tokens[:, 1:] = 0
        return tokens

    def forced_among_drafts(
        self, slots: np.ndarray, positions: np.ndarray, num_drafts: np.ndarray, max_drafts: int
    ) -> np.ndarray:
        """Return the token that each row must draw, or NO_TOKEN. The history has the drafts.

        Only what precedes a request's first row is remembered, as its drafts may be rejected.
        """
        is_first = num_drafts == 0
        for back in range(max_drafts, -1, -1):  # over what the last step may have accepted
            self.forced(slots[is_first], positions[is_first] - back)
        remembered = self._last_start.copy(), self._last_end.copy()
        tokens = np.empty(len(slots), np.int64)
        for count in range(num_drafts.max() + 1):
            rows = num_drafts == count
            cases = self.forced(slots[rows], positions[rows])
            is_newest = self._history[slots[rows], positions[rows], None] == self._cases[1:]
            tokens[rows] = cases[:, 0] + (cases[:, 1:] * is_newest).sum(axis=1)
        self._last_start, self._last_end = remembered
        return tokens


def _ends_with(tokens: np.ndarray, marker: Sequence[int]) -> np.ndarray:
    return np.asarray((tokens[:, tokens.shape[1] - len(marker) :] == marker).all(axis=1))


def _last_match(tokens: np.ndarray, marker: Sequence[int]) -> int:
    if len(tokens) < len(marker):
        return _NOWHERE
    starts = np.flatnonzero(_ends_with(sliding_window_view(tokens, len(marker)), marker))
    return int(starts[-1]) if len(starts) else _NOWHERE
