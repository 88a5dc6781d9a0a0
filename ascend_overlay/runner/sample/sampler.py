"""Samples on the card for the requests whose settings allow it, and through vLLM for the rest.

The choice is made for each request alone, so the noise that a seed gives does not depend on the
rest of the batch. The logits may, by rounding.
"""

import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import NO_LOGPROBS, CPUSampler, SamplerOutput

from ascend_overlay.devices import sampling
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.op import Resolver
from ascend_overlay.logger import logger
from ascend_overlay.runner.distributed.consensus import TrialError, run_on_all_ranks
from ascend_overlay.runner.graphs.capture import capture_sizes
from ascend_overlay.runner.sample import noise
from ascend_overlay.runner.sample.device_sampler import DeviceSampler, DeviceSamplerInputs
from ascend_overlay.runner.sample.report import LaunchedSampling, ReportReader, SamplingResult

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
    slots: Tensor  # on the card
    inputs: DeviceSamplerInputs

    def output(self, tokens: Tensor, logprobs: LogprobsTensors | None = None) -> SamplerOutput:
        """Return these [rows, 1] tokens of the host as vLLM's sampler would."""
        num_sampled = torch.from_numpy(self.is_sampled.astype(np.int32))
        return SamplerOutput(tokens, logprobs, None, num_sampled, torch.zeros_like(num_sampled))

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

    def __init__(self, host: CPUSampler, card: DeviceSampler, device: Device) -> None:
        self._host = host
        self.card = card
        self._device = device
        self._requests = np.empty(0)
        # By slot: the token that each request drew last, wherever it was sampled.
        self.newest_tokens = torch.zeros(
            host.req_states.max_num_reqs, dtype=torch.int32, device=device.torch_device
        )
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

    def prepare(self, batch: InputBatch) -> SamplingPlan:
        """Copy a step's settings to the card. It needs no request's newest token."""
        requests = batch.idx_mapping_np
        if not np.array_equal(requests, self._requests):
            self._requests, self._slots = requests, self._device.upload(requests, torch.int64)
        most = self._host.sampling_states.num_logprobs[requests].max()
        inputs = self.card.prepare(
            self._settings(batch, np.arange(batch.num_reqs)),
            num_logprobs=None if most == NO_LOGPROBS else int(most),
            normalize=self._host.logprobs_mode == "raw_logprobs",
        )
        return SamplingPlan(
            batch.req_ids,
            is_sampled=batch.seq_lens.numpy() >= batch.prefill_len_np,
            host_rows=np.flatnonzero(self._on_host[requests]),
            slots=self._slots,
            inputs=inputs,
        )

    def launch(
        self,
        plan: SamplingPlan,
        logits: Tensor,
        hidden_states: Tensor,
        grammar_output: GrammarOutput | None,
    ) -> LaunchedSampling:
        """Queue the sampling on the card, with no wait. The tensors have a row a request."""
        limit = min(torch.finfo(x.dtype).max for x in (logits, hidden_states))
        tokens, report = self.card.sample(logits, hidden_states, plan.inputs, limit)
        self.newest_tokens.index_copy_(0, plan.slots, tokens)
        read = ReportReader(plan.req_ids, plan.inputs.num_logprobs, limit)
        return LaunchedSampling(tokens, report, read)

    def merge(
        self, plan: SamplingPlan, from_card: SamplingResult, from_host: SamplerOutput
    ) -> SamplingResult:
        """Put the host's results in the plan's `host_rows`, and its tokens in `newest_tokens`."""
        rows = torch.from_numpy(plan.host_rows)
        tokens = from_card.tokens.index_copy(0, rows, from_host.sampled_token_ids)
        newest = self._device.upload(tokens.numpy()[:, 0], torch.int32)
        self.newest_tokens.index_copy_(0, plan.slots, newest)
        logprobs = from_card.logprobs
        if from_host.logprobs_tensors:
            logprobs = _merge_logprobs(logprobs, from_host.logprobs_tensors, rows, len(tokens))
        return from_card._replace(tokens=tokens, logprobs=logprobs)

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
    return SplitSampler(host, card, resolver.device)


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
    from_card: LogprobsTensors | None, from_host: LogprobsTensors, rows: Tensor, num_rows: int
) -> LogprobsTensors:
    """Return the card's logprobs, with the host's in `rows`.

    A request reads only as many columns as it asked for, so the others are padding.
    """
    parts = [(from_card, slice(None)), (from_host, rows)]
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
