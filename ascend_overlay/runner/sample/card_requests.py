"""Keeps what the card's sampler knows of each request, and makes each step's inputs from it.

A step whose batch is that of the step before runs no Python for single requests, but to find a
grammar's row. No step reads a request's newest token, unless the request came with it.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.cpu.sampler import CPUSampler

from ascend_overlay.devices.sampling import draw
from ascend_overlay.devices.sampling import settings as column
from ascend_overlay.devices.sampling.settings import Method
from ascend_overlay.devices.sampling.stages import ALWAYS, IN_PROMPT, MASK_BITS, Stage
from ascend_overlay.runner.sample.device_sampler import Biases, DeviceSampler, StepInputs
from ascend_overlay.runner.sample.request_failures import is_allowed
from ascend_overlay.runner.sample.thinking import Markers, ThinkingBudgets
from ascend_overlay.runner.sample.token_rules import BatchRules, Rules, rules_of

_PENALTIES = Stage.REPETITION | Stage.FREQUENCY
_DRAWS = (Stage.DRAW_CANDIDATES | Stage.DRAW | Stage.FILTER_AND_DRAW).value


class _Request(NamedTuple):
    """Holds what a slot's settings do not."""

    stages: Stage = Stage(0)
    rules: Rules | None = None
    has_budget: bool = False
    num_top_logprobs: int = 0
    num_named_logprobs: int = 0
    # With a grammar and `min_tokens`: the mask of what it may draw other than a stop token.
    continuations: np.ndarray | None = None

    @property
    def has_triggers(self) -> bool:
        """Whether its newest token decides which tokens are barred or forced."""
        return self.has_budget or bool(self.rules and self.rules.has_triggers)


class Grammars(NamedTuple):
    """Holds one step's bit masks."""

    rows: np.ndarray  # of logits, for each mask
    masks: np.ndarray  # int32, [len(rows), words]


class _Batch(NamedTuple):
    """Holds what stays the same for as long as a batch has the same requests."""

    slots: np.ndarray
    inputs: StepInputs
    rules: BatchRules | None
    budget_rows: np.ndarray
    num_named_logprobs: np.ndarray
    continuations: Mapping[int, np.ndarray]  # by row


class CardRequests:
    """Holds the requests that the card samples, by slot."""

    def __init__(self, card: DeviceSampler, host: CPUSampler, markers: Markers | None) -> None:
        self._card, self._shape = card, card.shape
        self._states, self._sampling_states = host.req_states, host.sampling_states
        self._history = host.req_states.all_token_ids.numpy()
        self._budgets = ThinkingBudgets(markers, self._history) if markers else None
        num_slots = card.shape.num_slots + 1
        self._settings = card.neutral[:1].repeat(num_slots, axis=0)
        self._seeds = np.zeros(num_slots, np.int64)
        self._requests = [_Request()] * num_slots
        self._has_triggers, self._has_penalties = np.zeros((2, num_slots), bool)
        self._ones = card.device.upload(np.ones(card.shape.max_rows), torch.float32)
        self._new_slots: set[int] = set()  # whose tokens the card has yet to be told
        self._batch: _Batch | None = None

    def add(self, slot: int, params: SamplingParams) -> None:
        """Take in a request that vLLM's sampler has, be it new or back from a preemption."""
        row, prompt_len = self._card.neutral[0].copy(), int(self._states.prompt_len_np[slot])
        row[column.SLOT] = slot
        stages = self._set_draw(slot, row, params) | _set_penalties(row, params)
        if params.allowed_token_ids:
            mask = self._mask_of(params.allowed_token_ids)
            self._card.device.upload_into(self._card.stages.masks[1 + slot], mask)
            row[column.ALLOWED_MASK] = 1 + slot
            stages |= Stage.MASKS
        if named := params.logprob_token_ids or ():
            ids = self._card.stages.named_ids[slot, : len(named)]
            self._card.device.upload_into(ids, np.array(named))
            row[column.NAMES_LOGPROBS] = 1
        num_top = int(self._sampling_states.num_logprobs[slot])
        if named or num_top >= 0:
            stages |= Stage.LOGPROBS
        budget = params.thinking_token_budget if self._budgets else None
        if self._budgets and budget is not None:
            self._budgets.add(slot, budget, int(self._states.prefill_len_np[slot]))

        self._settings[slot] = row
        self._requests[slot] = _Request(
            stages,
            rules_of(params, prompt_len, self._shape.vocab_size),
            budget is not None,
            max(num_top, 0),
            len(named),
            self._continuations(params),
        )
        self._has_triggers[slot] = self._requests[slot].has_triggers
        self._has_penalties[slot] = bool(stages & _PENALTIES)
        self._new_slots.add(slot)
        self._batch = None

    def inputs(
        self,
        slots: np.ndarray,
        positions: np.ndarray,
        num_drafts: np.ndarray,
        grammars: Grammars | None,
    ) -> StepInputs:
        """Return a step's inputs, given each row's slot and the position of its newest token.

        A row whose token no request gets has the spare slot. On a server that speculates, the card
        does not follow the newest tokens, so the history must have those of `has_triggers`.
        """
        if self._batch is None or not np.array_equal(slots, self._batch.slots):
            self._upload_new_tokens(slots)
            self._batch = self._gather(slots)
        batch = self._batch
        settings, stages, bars = batch.inputs.settings.copy(), batch.inputs.stages, None
        if stages & _DRAWS:
            offsets = draw.noise_offsets(self._seeds[slots], positions)
            settings[:, column.NOISE : column.FORCED] = offsets
        if max_drafts := self._shape.max_drafts:
            settings[:, column.NUM_DRAFTS] = num_drafts
        if self._budgets and len(rows := batch.budget_rows):
            if max_drafts:
                settings[rows, column.FORCED] = self._budgets.forced_among_drafts(
                    slots[rows], positions[rows], num_drafts[rows], max_drafts
                )
            else:
                settings[rows, column.FORCED :] = self._budgets.forced(slots[rows], positions[rows])
        if grammars:
            masks = self._shape.first_grammar_mask + np.arange(len(grammars.rows))
            settings[grammars.rows, column.GRAMMAR_MASK] = masks
            stages |= Stage.MASKS.value
        if batch.rules:
            may_stop = _rows_that_must_stop(batch.continuations, grammars)
            bars = batch.rules.bars(positions, self._history, may_stop)
            if max_drafts:
                bars = self._triggered(bars, positions)
            stages |= Stage.BARS.value if bars.size else 0
        return batch.inputs._replace(
            settings=settings, stages=stages, bars=bars, grammar_masks=grammars and grammars.masks
        )

    def has_triggers(self, slots: np.ndarray) -> bool:
        """Return whether the newest token of any of these requests can bar or force another."""
        return bool(self._has_triggers[slots].any())

    def count(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        """Count tokens that were drawn after accepted drafts, for the requests with penalties."""
        if (is_counted := self._has_penalties[slots]).any():
            places = (slots * self._shape.vocab_size + tokens)[is_counted]
            upload, counts = self._card.device.upload, self._card.stages.counts.view(-1)
            counts.index_add_(0, upload(places, torch.int32), self._ones[: len(places)])

    def num_named_logprobs(self) -> np.ndarray:
        """Return the number of `logprob_token_ids` in each row of the latest step."""
        assert self._batch
        return self._batch.num_named_logprobs

    def refused_ends(self, grammars: Grammars | None) -> list[tuple[np.ndarray, int]]:
        """Return each token that a budget can force, with the rows whose grammar refuses it."""
        if not (grammars and self._budgets and self._batch and len(self._batch.budget_rows)):
            return []
        return [
            (grammars.rows[~is_allowed(grammars.masks, token)], token)
            for token in set(self._budgets.markers.forced_end)
        ]

    def _triggered(self, bars: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return the bars that hold, going by the history, so that the card need not decide."""
        places, slots, triggers = bars
        newest = self._history[slots, positions[places // self._shape.vocab_size]]
        holding = bars[:, (triggers == ALWAYS) | (triggers == newest)]
        holding[2] = ALWAYS
        return holding

    def _set_draw(self, slot: int, row: np.ndarray, params: SamplingParams) -> Stage:
        if not params.temperature:
            return Stage(0)
        self._seeds[slot] = self._sampling_states.seeds_np[slot]
        top_k = int(self._sampling_states.top_k_np[slot])
        column.set_random(row, params.temperature, top_k, params.top_p, params.min_p)
        if row[column.METHOD] == Method.FROM_CANDIDATES:
            return Stage.DRAW_CANDIDATES
        is_filtered = top_k < self._shape.vocab_size or params.top_p < 1
        return Stage.FILTER_AND_DRAW if is_filtered else Stage.DRAW

    def _mask_of(self, tokens: Iterable[int] | slice) -> np.ndarray:
        """Return the bit mask that allows these tokens, as far as they have a logit."""
        bits, known = np.zeros(self._shape.mask_words * MASK_BITS, bool), self._shape.vocab_size
        bits[tokens if isinstance(tokens, slice) else [t for t in tokens if 0 <= t < known]] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def _continuations(self, params: SamplingParams) -> np.ndarray | None:
        if params.structured_outputs is None or not params.min_tokens:
            return None
        allowed = self._mask_of(params.allowed_token_ids or slice(self._shape.vocab_size))
        return allowed & ~self._mask_of(params.all_stop_token_ids)

    def _upload_new_tokens(self, slots: np.ndarray) -> None:
        """Upload the tokens that came with each request that now draws for the first time."""
        new = sorted(self._new_slots.intersection(slots.tolist()))
        self._new_slots.difference_update(new)
        stages, upload = self._card.stages, self._card.device.upload

        if counted := [slot for slot in new if self._has_penalties[slot]]:
            places, counts = map(np.concatenate, zip(*map(self._count, counted), strict=True))
            for slot in counted:
                stages.counts[slot].zero_()
            if len(places):
                values = upload(counts, torch.float32)
                stages.counts.view(-1).index_copy_(0, upload(places, torch.int64), values)
        if triggered := [slot for slot in new if self._has_triggers[slot]]:
            newest = self._history[triggered, self._states.prefill_len_np[triggered] - 1]
            index = upload(np.array(triggered), torch.int64)
            stages.newest_tokens.index_copy_(0, index, upload(newest, torch.int32))

    def _count(self, slot: int) -> tuple[np.ndarray, np.ndarray]:
        """Count the tokens that a request came with, as places in the flat table and values."""
        tokens = self._history[slot, : self._states.prefill_len_np[slot]]
        ids, which = np.unique(tokens, return_inverse=True)
        outputs = np.bincount(which[self._states.prompt_len_np[slot] :], minlength=len(ids))
        has_logit = (ids >= 0) & (ids < self._shape.vocab_size)
        places = slot * self._shape.vocab_size + ids.astype(np.int64)
        return places[has_logit], (outputs + IN_PROMPT)[has_logit]

    def _gather(self, slots: np.ndarray) -> _Batch:
        stages, rules, has_budget, num_top, num_named, continuations = zip(
            *(self._requests[slot] for slot in slots.tolist()), strict=True
        )
        inputs = StepInputs(
            self._settings[slots],
            stages=int(np.bitwise_or.reduce(stages)),
            num_top_logprobs=max(num_top),
            num_logprobs=max(num_top + num_named),
        )
        batch_rules = None
        if ruled := [row for row, each in enumerate(rules) if each]:
            given = [rules[row] for row in ruled]
            batch_rules = BatchRules(given, np.array(ruled), slots, self._shape.vocab_size)
            if len(batch_rules.biases):
                upload = self._card.device.upload
                places = upload(batch_rules.biased_places, torch.int32)
                biases = Biases(places, upload(batch_rules.biases, torch.float32))
                inputs = inputs._replace(biases=biases)
        by_row = {row: mask for row, mask in enumerate(continuations) if mask is not None}
        rows = np.flatnonzero(has_budget)
        return _Batch(slots, inputs, batch_rules, rows, np.array(num_named), by_row)


def _set_penalties(row: np.ndarray, params: SamplingParams) -> Stage:
    row[column.REPETITION_PENALTY] = params.repetition_penalty
    row[column.FREQUENCY_PENALTY] = params.frequency_penalty
    row[column.PRESENCE_PENALTY] = params.presence_penalty
    stages = Stage.REPETITION if params.repetition_penalty != 1 else Stage(0)
    return (
        stages | Stage.FREQUENCY if params.frequency_penalty or params.presence_penalty else stages
    )


def _rows_that_must_stop(
    continuations: Mapping[int, np.ndarray], grammars: Grammars | None
) -> list[int]:
    """Return the rows whose grammar leaves only stop tokens. It then outranks `min_tokens`."""
    if not continuations or not grammars:
        return []
    masks = dict(zip(grammars.rows.tolist(), grammars.masks, strict=True))
    return [row for row, others in continuations.items() if not (masks.get(row, -1) & others).any()]
