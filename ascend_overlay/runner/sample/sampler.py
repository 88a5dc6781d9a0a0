"""Samples on the card for the requests whose settings allow it, and through vLLM for the rest.

The choice is made for each request alone, so the noise that a seed gives does not depend on the
rest of the batch. The logits may, by rounding.
"""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.cpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.cpu.sampler import NO_LOGPROBS, CPUSampler, SamplerOutput

from ascend_overlay.devices import sampling
from ascend_overlay.runner.sample import noise
from ascend_overlay.runner.sample.device_sampler import DeviceSampler, DeviceSamplerOutput

_BY_REQUEST = (
    "expanded_idx_mapping",
    "expanded_local_pos",
    "idx_mapping",
    "idx_mapping_np",
    "logits_indices",
    "seq_lens",
    "seq_lens_cpu_upper_bound",
)


def needs_the_host(runner: Any) -> bool:
    """For flags that change the sampling of every request."""
    host = runner.sampler
    return bool(
        type(host) is not CPUSampler
        or host.logprobs_mode not in ("raw_logprobs", "raw_logits")
        or host.compute_nans
        or host.use_fp64_gumbel
        or host.return_sampling_mask
        or host.trace_replay_state
        or getattr(runner, "masked_token_ids", None) is not None
    )


class SplitSampler:
    """Takes the place of vLLM's sampler in the runner."""

    def __init__(self, host: Any, card: DeviceSampler) -> None:
        self._host, self.card = host, card
        self.penalties_state = host.penalties_state
        self._on_host = np.zeros_like(host.needs_logits_processing)
        self._noise_ids = noise.scramble(np.arange(sampling.noise_size(card.vocabulary)))

    def __call__(self, logits: Tensor, batch: Any) -> SamplerOutput:
        return self._host(logits, batch)

    def add_request(self, index: int, params: Any) -> None:
        # vLLM says whether a request needs more than the argmax. Asked about a greedy twin, it
        # tells of all else that it would do to the logits, be that new in this release.
        greedy_params = copy.copy(params)
        greedy_params.temperature = 0.0
        self._host.add_request(index, greedy_params)
        needs = self._host.needs_logits_processing
        self._on_host[index] = bool(
            needs[index] or params.logprob_token_ids or params.structured_outputs
        )
        needs[index] |= self._host.sampling_states.add_request(index, params)

    def prepare(self, batch: Any) -> None:
        """Before the model is launched, as a later copy to the card would wait for it."""
        on_host = self._on_host[batch.idx_mapping_np]
        self.host_rows, self.card_rows = np.flatnonzero(on_host), np.flatnonzero(~on_host)
        states, requests = self._host.sampling_states, batch.idx_mapping_np[self.card_rows]
        top = states.num_logprobs[requests].max(initial=NO_LOGPROBS)
        self._top = None if top == NO_LOGPROBS else int(top)
        temperature = states.temperature_np[requests]
        if not temperature.any():
            self.card.prepare(None)
            return
        keys = noise.row_keys(states.seeds_np[requests], batch.seq_lens.numpy()[self.card_rows] - 1)
        exp_noise = np.exp(noise.gumbel_noise(keys, self._noise_ids, use_fp64=False))
        top_k = states.top_k_np[requests] % states.vocab_size
        filters = top_k, states.top_p_np[requests], states.min_p_np[requests]
        self.card.prepare(sampling.pack_settings(temperature, *filters, exp_noise))

    def draw(self, logits: Tensor, hidden_states: Tensor) -> DeviceSamplerOutput:
        """For `card_rows`."""
        normalize = self._host.logprobs_mode == "raw_logprobs"
        return self.card.draw(logits, hidden_states, self._top, normalize)

    def host_part(self, batch: Any) -> Any:
        """The batch of `host_rows`, as far as vLLM's sampler reads it."""
        rows = self.host_rows
        return replace(
            batch,
            req_ids=[batch.req_ids[row] for row in rows],
            num_reqs=len(rows),
            cu_num_logits=batch.cu_num_logits[: len(rows) + 1],
            cu_num_logits_np=batch.cu_num_logits_np[: len(rows) + 1],
            **{name: getattr(batch, name)[rows] for name in _BY_REQUEST},
        )

    def output(
        self, batch: Any, sampled: DeviceSamplerOutput, from_host: SamplerOutput | None
    ) -> SamplerOutput:
        tokens, logprobs = sampled.tokens, sampled.logprobs and LogprobsTensors(*sampled.logprobs)
        if from_host:
            order = torch.from_numpy(np.argsort(np.concatenate((self.card_rows, self.host_rows))))
            tokens = torch.cat((tokens, from_host.sampled_token_ids))[order]
            parts = (
                (logprobs, len(self.card_rows)),
                (from_host.logprobs_tensors, len(self.host_rows)),
            )
            logprobs = _joined(parts, order)
        counts = get_num_sampled_and_rejected(
            batch.seq_lens.new_ones(batch.num_reqs),
            batch.seq_lens,
            batch.cu_num_logits,
            batch.idx_mapping,
            self._host.req_states.prefill_len,
        )
        return SamplerOutput(tokens, logprobs, None, *counts)


def _joined(parts: Any, order: Tensor) -> LogprobsTensors | None:
    """Each request reads only as many columns as it asked for, so the rest are padding."""
    widths = [found.logprobs.shape[1] for found, _ in parts if found]
    if not widths:
        return None
    ids = torch.zeros(len(order), max(widths), dtype=torch.int64)
    scores, ranks, start = torch.full(ids.shape, -torch.inf), torch.zeros_like(order), 0
    for found, count in parts:
        if found:
            place = slice(start, start + count), slice(found.logprobs.shape[1])
            ids[place], scores[place], ranks[place[0]] = found[:3]
        start += count
    return LogprobsTensors(ids[order], scores[order], ranks[order])
