"""Samples on the card, and through vLLM for a request that asks for what the card does not know.

The choice is made for each request alone, so the noise that a seed gives does not depend on the
rest of the batch. The logits may, by rounding.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import CPUSampler, SamplerOutput

from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.sampling.stages import SamplerShape
from ascend_overlay.devices.shapes import RowShape
from ascend_overlay.logger import logger
from ascend_overlay.runner.distributed.consensus import TrialError, run_on_all_ranks
from ascend_overlay.runner.graphs.capture import capture_sizes
from ascend_overlay.runner.sample import start_up
from ascend_overlay.runner.sample.card_requests import CardRequests, Grammars
from ascend_overlay.runner.sample.device_sampler import DeviceSampler
from ascend_overlay.runner.sample.parameters import request_needs_the_host, server_needs_the_host
from ascend_overlay.runner.sample.report import LaunchedSampling, ReportReader, SamplingResult
from ascend_overlay.runner.sample.thinking import Markers

_MAX_PLACES = 2**31  # in the flat logits or counts, which the card indexes in int32
# The fields of an `InputBatch` that vLLM's sampler reads, and that have a row for each request.
_BY_REQUEST = (
    "expanded_idx_mapping",
    "expanded_local_pos",
    "idx_mapping",
    "idx_mapping_np",
    "logits_indices",
    "seq_lens",
    "seq_lens_cpu_upper_bound",
)


class SamplingPlan(NamedTuple):
    """Says how to sample one step. The card samples every row, and the host some of them again."""

    req_ids: list[str]
    is_sampled: np.ndarray  # false for a row whose prefill does not end in this step
    host_rows: np.ndarray  # if there are any, the step must wait for their logits
    slots: np.ndarray
    positions: np.ndarray  # of each row's newest token
    num_drafts: np.ndarray  # of its request's, that come before each row's token

    def output(self, tokens: Tensor) -> SamplerOutput:
        """Return these [rows, 1] tokens of the host as vLLM's sampler would."""
        num_sampled = torch.from_numpy(self.is_sampled.astype(np.int32))
        return SamplerOutput(tokens, None, None, num_sampled, torch.zeros_like(num_sampled))

    def host_part(self, batch: InputBatch) -> InputBatch:
        """Return the batch of `host_rows`, as far as vLLM's sampler reads it."""
        rows = self.host_rows
        return replace(
            batch,
            req_ids=[batch.req_ids[row] for row in rows],
            num_reqs=len(rows),
            cu_num_logits=batch.cu_num_logits[: len(rows) + 1],
            cu_num_logits_np=batch.cu_num_logits_np[: len(rows) + 1],
            **{name: getattr(batch, name)[rows] for name in _BY_REQUEST},
        )

    def host_grammars(self, grammars: GrammarOutput | None) -> GrammarOutput | None:
        """Return the bit masks of `host_rows`."""
        if grammars is None:
            return None
        req_ids = np.array(grammars.structured_output_request_ids, dtype=object)
        on_host = np.isin(req_ids, [self.req_ids[row] for row in self.host_rows])
        return GrammarOutput(req_ids[on_host].tolist(), grammars.grammar_bitmask[on_host])


class SplitSampler:
    """Takes the place of vLLM's sampler in the runner. Calling it samples on the host."""

    def __init__(self, host: CPUSampler, card: DeviceSampler) -> None:
        self.host, self.card = host, card
        self.penalties_state = host.penalties_state
        # By slot: the token that each request drew last, wherever it was sampled.
        self.newest_tokens = card.stages.newest_tokens
        self._requests = CardRequests(card, host, thinking_markers(host))
        self.on_host = np.zeros_like(host.needs_logits_processing)  # by slot

    def __call__(self, logits: Tensor, batch: InputBatch) -> SamplerOutput:
        return self.host(logits, batch)

    def add_request(self, index: int, params: SamplingParams) -> None:
        self.on_host[index] = request_needs_the_host(self.host, index, params)
        self.host.add_request(index, params)
        if not self.on_host[index]:
            self._requests.add(index, params)

    def prepare(self, batch: InputBatch) -> SamplingPlan:
        """Note what sampling needs of the batch, whose tensors the next step overwrites."""
        slots, lengths = batch.idx_mapping_np, batch.seq_lens.numpy()
        host_rows = np.flatnonzero(self.on_host[slots])
        is_sampled = lengths >= batch.prefill_len_np
        num_drafts = batch.expanded_local_pos.numpy()
        return SamplingPlan(batch.req_ids, is_sampled, host_rows, slots, lengths - 1, num_drafts)

    def reads_drafts(self, slots: np.ndarray) -> bool:
        """Return whether the host must know these requests' drafts before `launch`."""
        return bool(self.on_host[slots].any()) or self._requests.has_triggers(slots)

    def count(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        """Tell the card's penalties of the tokens that were drawn after accepted drafts."""
        self._requests.count(slots, tokens)

    def launch(
        self,
        plan: SamplingPlan,
        logits: Tensor,
        hidden_states: Tensor,
        grammar_output: GrammarOutput | None,
    ) -> LaunchedSampling:
        """Queue the sampling on the card, with no wait. The tensors have a row a request.

        The host's history must hold all of each request's tokens but the newest.
        """
        is_wanted = plan.is_sampled.copy()
        is_wanted[plan.host_rows] = False
        slots = np.where(is_wanted, plan.slots, self.card.shape.spare_slot)
        requests, grammars = self._requests, self._grammars(plan, grammar_output)
        inputs = requests.inputs(slots, plan.positions, plan.num_drafts, grammars)
        report = self.card.sample(logits, hidden_states, inputs)
        limit = min(torch.finfo(logits.dtype).max, torch.finfo(hidden_states.dtype).max)
        named, refused = requests.num_named_logprobs(), requests.refused_ends(grammars)
        return LaunchedSampling(
            report, ReportReader(plan.req_ids, is_wanted, limit, named, refused)
        )

    def merge(
        self, plan: SamplingPlan, from_card: SamplingResult, from_host: SamplerOutput
    ) -> SamplingResult:
        """Put the host's results in the plan's `host_rows`, and its tokens in `newest_tokens`."""
        rows, upload = torch.from_numpy(plan.host_rows), self.card.device.upload
        newest = upload(from_host.sampled_token_ids.numpy()[:, 0], torch.int32)
        self.newest_tokens.index_copy_(0, upload(plan.slots[plan.host_rows], torch.int64), newest)
        tokens = from_card.tokens.index_copy(0, rows, from_host.sampled_token_ids)
        logprobs = from_card.logprobs
        if from_host.logprobs_tensors:
            logprobs = _merge_logprobs(logprobs, from_host.logprobs_tensors, rows, len(tokens))
        return from_card._replace(tokens=tokens, logprobs=logprobs)

    def _grammars(self, plan: SamplingPlan, given: GrammarOutput | None) -> Grammars | None:
        if given is None or not given.structured_output_request_ids:
            return None
        row_of = dict(zip(plan.req_ids, range(len(plan.req_ids)), strict=True))
        rows = np.array(list(map(row_of.__getitem__, given.structured_output_request_ids)))
        # The backend `guidance` makes masks for the tokenizer's vocabulary, if that is larger.
        return Grammars(rows, given.grammar_bitmask[:, : self.card.shape.mask_words])


def thinking_markers(host: CPUSampler) -> Markers | None:
    """Return the tokens by which thinking budgets go, if the server has a reasoning parser."""
    state = host.thinking_budget_state
    if not state.enabled:
        return None
    return Markers(
        state.reasoning_start_token_ids,
        state.natural_reasoning_end_token_ids,
        state.reasoning_end_token_ids,
    )


def sampler_shape(host: CPUSampler, dtype: torch.dtype, max_drafts: int = 0) -> SamplerShape:
    """Return the sizes of a card's sampler that stands in for `host`, given the logits' dtype."""
    states, markers = host.req_states, thinking_markers(host)
    with_drafts = min(states.max_num_reqs * (1 + max_drafts), states.max_num_batched_tokens)
    return SamplerShape(
        dtype,
        states.vocab_size,
        max_rows=max(states.max_num_reqs, with_drafts),
        num_slots=states.max_num_reqs,
        max_named_logprobs=MAX_LOGPROB_TOKEN_IDS,
        normalize=host.logprobs_mode == "raw_logprobs",
        triggers=markers.triggers if markers else (),
        max_drafts=max_drafts,
    )


def split_sampler(
    host: CPUSampler, config: VllmConfig, resolver: Resolver
) -> CPUSampler | SplitSampler:
    """Return a sampler that uses the card, or `host` if a flag or the card's trial forbids that."""
    model = config.model_config
    shape = sampler_shape(host, model.head_dtype, config.num_speculative_tokens)
    is_too_large = (max(shape.max_rows, shape.num_slots) + 1) * shape.vocab_size > _MAX_PLACES
    if is_too_large or server_needs_the_host(host, config):
        cause = "--max-num-seqs is too large" if is_too_large else "a flag or the model asks for it"
        logger.warning("Sampling on the host, as %s. Each step waits for its logits.", cause)
        return host
    card = DeviceSampler(resolver, shape, RowShape(model.dtype, model.get_hidden_size()))
    try:
        run_on_all_ranks(lambda: start_up.confirm(card))
    except TrialError as error:
        logger.warning("Sampling on the host, as the card's failed its trial: %s.", error)
        return host
    start_up.capture(card, capture_sizes(config, resolver.device))
    return SplitSampler(host, card)


def _merge_logprobs(
    from_card: LogprobsTensors | None, from_host: LogprobsTensors, rows: Tensor, num_rows: int
) -> LogprobsTensors:
    """Return the card's logprobs, with the host's in `rows`.

    A request reads only as many columns as it asked for, so the others are padding.
    """
    parts = (from_card, torch.arange(num_rows)), (from_host, rows)
    widest = max(found.logprobs.shape[1] for found, _ in parts if found)
    token_ids = torch.zeros(num_rows, widest, dtype=torch.int64)
    logprobs = torch.full(token_ids.shape, -torch.inf)
    ranks = torch.zeros(num_rows, dtype=torch.int64)
    for found, where in parts:
        if found:
            width = found.logprobs.shape[1]
            token_ids[where, :width] = found.logprob_token_ids
            logprobs[where, :width] = found.logprobs
            ranks[where] = found.selected_token_ranks
    return LogprobsTensors(token_ids, logprobs, ranks)
