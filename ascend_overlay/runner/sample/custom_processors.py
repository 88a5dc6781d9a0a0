"""Runs custom logits processors in the host's sampler, as vLLM's GPU runner calls them."""

from collections.abc import Iterable
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.worker.cpu.logits_processors import LogitsContext, LogitsProcessor
from vllm.v1.worker.cpu.states import CPURequestState
from vllm.v1.worker.gpu.sample import logits_processor as interface

_TABLES = ("all_token_ids", "prompt_len", "prefill_len", "total_len")


class CustomProcessors(LogitsProcessor):
    """Stands for all of them in the sampler's list. The host samples a request that one accepts."""

    def __init__(self, config: VllmConfig, states: CPURequestState) -> None:
        named = config.model_config.logits_processors or ()
        # This also loads those of the entry point group `vllm.logits_processors`.
        self.processors = interface.build_custom_logits_processors(
            config, _as_on_a_gpu(states), False, named
        )
        self._states = states
        self._arriving: dict[str, SamplingParams] = {}
        self._is_accepted = np.zeros(states.max_num_reqs, bool)  # by slot
        self._has_staged = False

    def expect(self, requests: Iterable[NewRequestData]) -> None:
        """Note the parameters of a step's new requests, before the sampler is given them."""
        self._arriving = {each.req_id: each.sampling_params for each in requests}

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        """Ask each processor once, about the true parameters.

        The card's sampler first asks about a stripped copy, which a processor must not see.
        """
        if params := self._arriving.pop(self._states.index_to_req_id[req_idx], None):
            answers = [each.add_request(req_idx, params) for each in self.processors]
            self._is_accepted[req_idx], self._has_staged = any(answers), True
        return bool(self._is_accepted[req_idx])

    def apply_staged_writes(self) -> None:
        """Tell the processors that the step's new requests have all been added."""
        if self._has_staged:
            self._has_staged = False
            for each in self.processors:
                each.apply_staged_writes()

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        if not self._is_accepted[ctx.idx_mapping_np].any():
            return logits
        context = self._context(ctx)
        for each in self.processors:
            logits = each.apply(logits, context)
        return logits

    def _context(self, ctx: LogitsContext) -> interface.LogitsContext:
        """Return the batch with true tokens for placeholders, and each request listed once.

        With drafts, the sampler has each row as a request. Rows numbered [0, 1, 2, 0] within their
        requests become two, whose last rows are 2 and 3.
        """
        if (is_placeholder := ctx.input_ids < 0).any():
            known = self._states.all_token_ids[ctx.expanded_idx_mapping, ctx.pos]
            ctx = replace(ctx, input_ids=torch.where(is_placeholder, known, ctx.input_ids))
        last_rows = np.flatnonzero(np.append(ctx.expanded_local_pos.numpy()[1:] == 0, True))
        return interface.LogitsContext(
            expanded_idx_mapping=ctx.expanded_idx_mapping,
            idx_mapping=ctx.idx_mapping[last_rows],
            idx_mapping_np=ctx.idx_mapping_np[last_rows],
            expanded_local_pos=ctx.expanded_local_pos,
            input_ids=ctx.input_ids,
            pos=ctx.pos,
            seq_lens_upper_bound_np=ctx.seq_lens_upper_bound_np[last_rows],
        )


def _as_on_a_gpu(states: CPURequestState) -> SimpleNamespace:
    """Return the request state with each table as `.gpu`, `.cpu` and `.np`, all on the host."""
    tables = {name: getattr(states, name) for name in _TABLES}
    return SimpleNamespace(
        device=states.device,
        max_num_reqs=states.max_num_reqs,
        vocab_size=states.vocab_size,
        **{name: SimpleNamespace(gpu=x, cpu=x, np=x.numpy()) for name, x in tables.items()},
    )
