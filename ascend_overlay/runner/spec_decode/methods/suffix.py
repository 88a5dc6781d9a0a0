"""Drafts what followed the longest end of a request's text, in it or in a finished answer."""

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ascend_overlay.runner.spec_decode.lookup import (
    LookupDrafter,
    Matches,
    longest_matches,
    own_matches,
)

if TYPE_CHECKING:
    from ascend_overlay.runner.model_runner import OverlayModelRunner

_END = -1  # follows each answer
_KEY_LENS = (2, 4)  # a short key finds more, and a long one is less often displaced
_WAYS = 8  # places for each key, from as many answers
_FACTORS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F])  # odd, with mixed bits


class Corpus:
    """Holds the latest answers in a ring, with a hash table of what follows each few tokens.

    An entry may be stale or another key's, which costs nothing but its room: each is checked.
    """

    def __init__(self, capacity: int) -> None:
        self._tokens = np.full(capacity, _END, np.int32)
        self._places = np.zeros((max(capacity // 2, 256) | 1, _WAYS), np.int32)
        self._head = self._num_answers = 0

    def add(self, answer: np.ndarray) -> None:
        """Keep an answer, or as much of its end as fits, in the place of the oldest."""
        answer = answer[max(len(answer) + 1 - len(self._tokens), 0) :]
        start = self._head if self._head + len(answer) < len(self._tokens) else 0
        self._head = start + len(answer) + 1
        self._tokens[start : self._head] = np.append(answer, _END)
        way, self._num_answers = self._num_answers % _WAYS, self._num_answers + 1
        for length in _KEY_LENS:
            if len(answer) > length:
                buckets = self._buckets(sliding_window_view(answer[:-1], length))
                self._places[buckets, way] = np.arange(start + length, start + len(answer))

    def matches(self, tail: np.ndarray) -> Matches:
        """Return the places that follow the longest end of `tail`, if that is as long as a key."""
        buckets = [self._buckets(tail[-length:]) for length in _KEY_LENS if length <= len(tail)]
        places = np.unique(self._places[buckets])
        found = longest_matches(self._tokens, tail, places[self._tokens[places] != _END])
        return found if found.length >= _KEY_LENS[0] else Matches(0, places[:0])

    def most_frequent(self, places: np.ndarray, count: int) -> np.ndarray:
        """Return what most often follows these places, token by token. The newest wins a tie."""
        ages = (self._head - places) % len(self._tokens)
        texts = [self._tokens[place : place + count].tolist() for place in places[ages.argsort()]]
        chosen: list[int] = []
        for index in range(count):
            # The ring ends with _END too, so a text that is cut short has stopped by then.
            if not (texts := [text for text in texts if text[index] != _END]):
                break
            ((token, _),) = Counter(text[index] for text in texts).most_common(1)
            texts = [text for text in texts if text[index] == token]
            chosen.append(token)
        return np.array(chosen, np.int32)

    def _buckets(self, keys: np.ndarray) -> np.ndarray:
        return np.asarray(keys @ _FACTORS[: keys.shape[-1]] % len(self._places))


class SuffixDrafter(LookupDrafter):
    """Prefers the request's own text, unless an answer matches more of it."""

    def __init__(self, runner: "OverlayModelRunner") -> None:
        super().__init__(runner)
        capacity = self.config.suffix_decoding_corpus_tokens
        is_shared = capacity and self.config.suffix_decoding_max_cached_requests
        self._corpus = Corpus(capacity) if is_shared else None

    def continuation(self, text: np.ndarray) -> np.ndarray:
        depth = self.config.suffix_decoding_max_tree_depth
        own = own_matches(text, depth)
        if self._corpus and (others := self._corpus.matches(text[-depth:])).length > own.length:
            return self._corpus.most_frequent(others.places, self.num_drafts)
        return text[own.places[-1] :] if own.length else text[:0]

    def remove_request(self, slot: int, is_finished: bool) -> None:
        states = self.runner.req_states
        prompt_len, total_len = int(states.prompt_len_np[slot]), int(states.total_len[slot])
        if self._corpus and is_finished and total_len > prompt_len:
            # With the prompt's last tokens, so that a key leads to the answer's first ones.
            start = max(prompt_len + 1 - _KEY_LENS[-1], 0)
            self._corpus.add(states.all_token_ids.numpy()[slot, start:total_len])


DRAFTER = SuffixDrafter
