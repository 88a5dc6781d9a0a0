"""Samples on the card for the requests whose settings allow it, and through vLLM for the rest.

The choice is made for each request alone, so the noise that a seed gives does not depend on the
rest of the batch. The logits may, by rounding.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.cpu.input_batch import InputBatch, get_num_sampled_and_rejected
from vllm.v1.worker.cpu.sampler import NO_LOGPROBS, CPUSampler, SamplerOutput

from ascend_overlay.devices import sampling
from ascend_overlay.devices.op import Resolver
from ascend_overlay.logger import logger
from ascend_overlay.runner.distributed.consensus import TrialError, run_on_all_ranks
from ascend_overlay.runner.graphs.capture import capture_sizes
from ascend_overlay.runner.sample import noise
from ascend_overlay.runner.sample.device_sampler import (
    DeviceSampler,
    DeviceSamplerInputs,
    DeviceSamplerOutput,
)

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
    """Says which rows of one step's batch the card samples, and which the host."""

    card_rows: np.ndarray
    host_rows: np.ndarray
    inputs: DeviceSamplerInputs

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


class SplitSampler:
    """Takes the place of vLLM's sampler in the runner. Calling it samples on the host."""

    def __init__(self, host: CPUSampler, card: DeviceSampler) -> None:
        self._host = host
        self.card = card
        self.penalties_state = host.penalties_state
        self._on_host = np.zeros_like(host.needs_logits_processing)
        self._noise_ids = noise.scramble(np.arange(sampling.noise_size(card.vocab_size)))

    def __call__(self, logits: Tensor, batch: InputBatch) -> SamplerOutput:
        return self._host(logits, batch)

    def add_request(self, index: int, params: SamplingParams) -> None:
        # vLLM says whether a request needs more than the argmax. Asked about a greedy copy, it
        # tells of all else that it would do to the logits, even what is new in this release.
        greedy_params = copy.copy(params)
        greedy_params.temperature = 0.0
        self._host.add_request(index, greedy_params)
        needs = self._host.needs_logits_processing
        self._on_host[index] = bool(
            needs[index] or params.logprob_token_ids or params.structured_outputs
        )
        needs[index] |= self._host.sampling_states.add_request(index, params)

    def prepare(self, batch: InputBatch) -> SamplingPlan | None:
        """Divide the batch and copy the card's settings to it. Return None if it gets no row."""
        on_host = self._on_host[batch.idx_mapping_np]
        card_rows = np.flatnonzero(~on_host)
        if not len(card_rows):
            return None
        requests = batch.idx_mapping_np[card_rows]
        most = self._host.sampling_states.num_logprobs[requests].max()
        inputs = self.card.prepare(
            self._settings(batch, card_rows),
            num_logprobs=None if most == NO_LOGPROBS else int(most),
            normalize=self._host.logprobs_mode == "raw_logprobs",
        )
        return SamplingPlan(card_rows, np.flatnonzero(on_host), inputs)

    def merge(
        self,
        batch: InputBatch,
        plan: SamplingPlan,
        from_card: DeviceSamplerOutput,
        from_host: SamplerOutput | None,
    ) -> SamplerOutput:
        """Return both results as one, in the batch's order."""
        tokens = from_card.tokens
        logprobs = LogprobsTensors(*from_card.logprobs) if from_card.logprobs else None
        if from_host:
            order = torch.from_numpy(np.argsort(np.concatenate((plan.card_rows, plan.host_rows))))
            tokens = torch.cat((tokens, from_host.sampled_token_ids))[order]
            parts = (
                (logprobs, len(plan.card_rows)),
                (from_host.logprobs_tensors, len(plan.host_rows)),
            )
            logprobs = _merge_logprobs(parts, order)
        counts = get_num_sampled_and_rejected(
            batch.seq_lens.new_ones(batch.num_reqs),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self._host.req_states.prefill_len,
        )
        return SamplerOutput(tokens, logprobs, None, *counts)

    def _settings(self, batch: InputBatch, rows: np.ndarray) -> np.ndarray | None:
        """Return the packed settings of these rows, or None if all are greedy."""
        states = self._host.sampling_states
        requests = batch.idx_mapping_np[rows]
        temperature = states.temperature_np[requests]
        if not temperature.any():
            return None
        keys = noise.row_keys(states.seeds_np[requests], batch.seq_lens.numpy()[rows] - 1)
        exp_noise = np.exp(noise.gumbel_noise(keys, self._noise_ids, use_fp64=False))
        top_k = states.top_k_np[requests] % states.vocab_size
        top_p, min_p = states.top_p_np[requests], states.min_p_np[requests]
        return sampling.pack_settings(temperature, top_k, top_p, min_p, exp_noise)


def split_sampler(
    host: CPUSampler, config: VllmConfig, resolver: Resolver
) -> CPUSampler | SplitSampler:
    """Return a sampler that uses the card, or `host` if a flag or the card's trial forbids that."""
    if _flags_need_the_host(host, config):
        return host
    card = DeviceSampler(resolver, config.model_config)
    try:
        run_on_all_ranks(card.confirm)
    except TrialError as error:
        logger.warning("Sampling on the host, as the card's failed its trial: %s.", error)
        return host
    card.capture(capture_sizes(config, resolver.device))
    return SplitSampler(host, card)


def _flags_need_the_host(host: CPUSampler, config: VllmConfig) -> bool:
    return bool(
        type(host) is not CPUSampler
        or host.logprobs_mode not in ("raw_logprobs", "raw_logits")
        or host.compute_nans
        or host.use_fp64_gumbel
        or host.return_sampling_mask
        or host.trace_replay_state
        or getattr(config.model_config, "masked_token_ids", None)  # from vLLM 0.35
    )


def _merge_logprobs(
    parts: Sequence[tuple[LogprobsTensors | None, int]], order: Tensor
) -> LogprobsTensors | None:
    """Join each part's logprobs, given beside its number of rows.

    A request reads only as many columns as it asked for, so the others are padding.
    """
    widths = [found.logprobs.shape[1] for found, _ in parts if found]
    if not widths:
        return None
    token_ids = torch.zeros(len(order), max(widths), dtype=torch.int64)
    logprobs = torch.full(token_ids.shape, -torch.inf)
    ranks = torch.zeros_like(order)
    start = 0
    for found, num_rows in parts:
        rows = slice(start, start + num_rows)
        if found:
            width = found.logprobs.shape[1]
            token_ids[rows, :width] = found.logprob_token_ids
            logprobs[rows, :width] = found.logprobs
            ranks[rows] = found.selected_token_ranks
        start += num_rows
    return LogprobsTensors(token_ids[order], logprobs[order], ranks[order])
