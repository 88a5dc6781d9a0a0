"""Drafts with no model, by finding a request's last tokens in earlier text."""

from abc import abstractmethod
from typing import NamedTuple

import numpy as np

from ascend_overlay.runner.spec_decode.drafter import NO_DRAFT, Drafter, DraftStep


class Matches(NamedTuple):
    """Holds the places in a text that follow the longest end of another."""

    length: int  # 0 if there are none
    places: np.ndarray  # ascending


def longest_matches(text: np.ndarray, tail: np.ndarray, places: np.ndarray) -> Matches:
    """Keep those of the ascending `places` that follow the longest end of `tail` in `text`.

    In the text [1, 2, 9, 3, 2, 8], the tail [1, 2] ends before place 2, and only its 2 before 5.
    """
    length = 0
    for token in tail[::-1].tolist():
        longer = places[np.searchsorted(places, length + 1) :]
        longer = longer[text[longer - length - 1] == token]
        if not len(longer):
            break
        length, places = length + 1, longer
    return Matches(length, places if length else places[:0])


def own_matches(text: np.ndarray, max_length: int) -> Matches:
    """Return where a text's last tokens, up to `max_length` of them, came earlier in it."""
    return longest_matches(text, text[-max_length:], np.flatnonzero(text[:-1] == text[-1]) + 1)


class LookupDrafter(Drafter):
    """Drafts on the host, for one request after another."""

    def propose(self, step: DraftStep) -> np.ndarray:
        history = self.runner.req_states.all_token_ids.numpy()
        drafts = np.full((len(step.is_sampled), self.num_drafts), NO_DRAFT)
        for row in np.flatnonzero(step.is_sampled):
            text = history[step.batch.idx_mapping_np[row], : step.context_lens[row] + 1]
            found = self.continuation(text)[: self.num_drafts]
            drafts[row, : len(found)] = found
        return drafts

    @abstractmethod
    def continuation(self, text: np.ndarray) -> np.ndarray:
        """Return the tokens that are likely to follow a request's, however many or few."""
