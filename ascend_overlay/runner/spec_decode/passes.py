"""Runs a draft model once for each draft, with no wait: each pass reads the last one's token."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.sampling.draw import bounded
from ascend_overlay.runner.graphs.runner import DecodeStep
from ascend_overlay.runner.spec_decode.loading import LoadedDraft

LAST_DRAFT = -1  # as an input id: the token that the pass before has chosen


class Plan(NamedTuple):
    """Holds the numbers of a step's passes, on the host."""

    passes: list[DecodeStep]  # the first has each request's new tokens, and the others one each
    sources: np.ndarray  # for each token of the first pass, its row of the target's states
    last_tokens: np.ndarray  # of each request, in the first pass


class Pass(NamedTuple):
    """Holds the inputs of one forward pass, on the device."""

    input_ids: Tensor | None  # a later pass with none takes LAST_DRAFT throughout
    positions: Tensor
    context: AbstractContextManager[None]  # vLLM's forward context


class DraftModel(LoadedDraft):
    """Drafts greedily. A method overrides what its models do differently."""

    def read_target(self, states: Tensor) -> Tensor:
        """Turn the target's states into those that the first pass takes."""
        return states

    def choose(self, hidden_states: Tensor) -> Tensor:
        """Return the likeliest token after each row, as an int32 id of the target's."""
        return bounded(self.model.compute_logits(hidden_states).argmax(-1), self.vocab_size)

    def run(
        self, passes: Sequence[Pass], states: Tensor | None, last_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the drafts as [requests, passes], and the states that gave the last of them.

        `states` has the target's row for each token of the first pass, if the model reads those.
        """
        drafts: list[Tensor] = []
        for input_ids, positions, context in passes:
            if input_ids is None:
                input_ids = drafts[-1]
            elif drafts:
                input_ids = torch.where(input_ids == LAST_DRAFT, drafts[-1], input_ids)
            with context, self.in_use():
                if states is not None and not drafts:
                    states = self.read_target(states)
                given = {} if states is None else {"hidden_states": states}
                output = self.model(input_ids=input_ids, positions=positions, **given)
                # Some give one state for the logits, and another for the next pass.
                final, fed_back = output if isinstance(output, tuple) else (output, output)
                if not drafts:
                    final, fed_back = (x.index_select(0, last_tokens) for x in (final, fed_back))
                drafts.append(self.choose(final))
            states = None if states is None else fed_back
        return torch.stack(drafts, 1), final
