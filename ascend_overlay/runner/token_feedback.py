"""Lets a step use the tokens of the one before, while they are still on the card.

Until a token arrives, the host's tables hold a placeholder for it: -1 minus its request's slot.
That goes to the card as any other id does, where the request's newest token takes its place.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.states import CPURequestState

# Waits for one step's tokens, and returns them on the host as int64 [rows, 1].
FetchTokens = Callable[[], Tensor]


def placeholders(slots: np.ndarray) -> Tensor:
    """Return [rows, 1] placeholders for the newest tokens of the requests in these slots."""
    return torch.from_numpy(-1 - slots[:, None].astype(np.int64))


def resolve(input_ids: Tensor, newest_tokens: Tensor) -> Tensor:
    """Replace each placeholder by its slot's newest token, on the card.

    With newest tokens [50, 60, 70], the ids [4, -3, -1] give [4, 70, 50].
    """
    slots = (-1 - input_ids).clamp_(min=0)
    return torch.where(input_ids < 0, newest_tokens.index_select(0, slots), input_ids)


class _Expected(NamedTuple):
    fetch: FetchTokens
    slots: np.ndarray
    positions: np.ndarray  # of each row's token in its request
    is_wanted: np.ndarray  # false for an unfinished prefill, and once a slot has a new request


class TokenHistory:
    """Puts tokens in the place of their placeholders, in vLLM's tables on the host.

    Only the worker's main thread may call it, as that alone changes those tables.
    """

    def __init__(self, states: CPURequestState) -> None:
        self._states = states
        self._expected: deque[_Expected] = deque()  # oldest first

    def expect(self, fetch: FetchTokens, batch: InputBatch) -> None:
        """Note a step's tokens, before vLLM appends their placeholders to the requests."""
        slots = batch.idx_mapping_np
        is_sampled = batch.seq_lens.numpy() >= batch.prefill_len_np
        positions = self._states.total_len.numpy()[slots]
        self._expected.append(_Expected(fetch, slots, positions, is_sampled))

    def append_placeholders(self, fetch: FetchTokens, batch: InputBatch) -> None:
        """Note a step's tokens on a pipeline stage that does not sample, where vLLM adds none."""
        self.expect(fetch, batch)
        slots = batch.idx_mapping_np[self._expected[-1].is_wanted]
        self._states.total_len.numpy()[slots] += 1
        self._states.last_sampled_tokens.numpy()[slots] = placeholders(slots).numpy()

    def newest_fetch(self) -> FetchTokens:
        """Return the function that gives the latest step's tokens."""
        return self._expected[-1].fetch

    def forget(self, slots: Iterable[int]) -> None:
        """Drop the tokens that are expected for the former requests of these slots."""
        if reused := list(slots):
            for step in self._expected:
                step.is_wanted[np.isin(step.slots, reused)] = False

    def mend(self, keep: int = 0) -> None:
        """Write the tokens of all steps but the last `keep`. It waits for any that are late."""
        while len(self._expected) > keep:
            self._write(self._expected.popleft())

    def mend_for(self, slots: np.ndarray) -> None:
        """Write the oldest steps' tokens, until these slots' newest ones are among them."""
        newest = self._states.last_sampled_tokens.numpy()
        while self._expected and (newest[slots] < 0).any():
            self._write(self._expected.popleft())

    def _write(self, step: _Expected) -> None:
        states, rows = self._states, step.is_wanted
        tokens = step.fetch().numpy()[rows, 0]
        slots, positions = step.slots[rows], step.positions[rows]
        history = states.all_token_ids.numpy()
        fits = positions < history.shape[1]  # a token past the model's length ends its request
        history[slots[fits], positions[fits]] = tokens[fits]
        is_newest = states.total_len.numpy()[slots] == positions + 1
        states.last_sampled_tokens.numpy()[slots[is_newest], 0] = tokens[is_newest]
