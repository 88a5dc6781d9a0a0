"""Adds drafts to each step: it feeds them, verifies them, and has the next ones proposed.

Attention takes its lengths on the host, so the host must know how many drafts stood before it can
launch anything more. That is the step's one wait, and it comes before drafting.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch
from vllm.v1.worker.cpu.sampler import SamplerOutput

from ascend_overlay.devices.verification.confirm import KernelResolver
from ascend_overlay.runner.host_ops.ragged import flatten
from ascend_overlay.runner.model_runner import OverlayModelRunner
from ascend_overlay.runner.sample.sampler import SplitSampler
from ascend_overlay.runner.spec_decode.drafter import (
    NO_DRAFT,
    Drafter,
    DraftStep,
    TargetStates,
    drafter_class,
)
from ascend_overlay.runner.spec_decode.drafts import Drafts
from ascend_overlay.runner.spec_decode.rows import Rows, indices_of, rows_to_verify
from ascend_overlay.runner.step_output import StepOutput


class SpeculativeRunner(OverlayModelRunner):
    """Is the runner of a server with --speculative-config."""

    drafter: Drafter
    drafts: Drafts
    # Of the step under way.
    _scheduled: SchedulerOutput
    _rows: Rows
    _num_verified: np.ndarray  # by request: the drafts that are not padding
    _target: TargetStates

    def __init__(self, vllm_config: VllmConfig, resolver: KernelResolver) -> None:
        super().__init__(vllm_config, resolver)
        self._max_drafts: int = vllm_config.num_speculative_tokens
        self._tokens = self.req_states.all_token_ids.numpy()
        self._has_grammar = np.zeros(self.max_num_reqs, bool)  # by slot
        self._scheduler_knows_drafts = False  # whether it has asked since the last step

    # Start-up.

    def load_model(self, *args: object, **kwargs: object) -> None:
        super().load_model(*args, **kwargs)
        self.drafter = drafter_class(self.vllm_config.speculative_config.method)(self)

    def bind_kernels(self) -> None:
        super().bind_kernels()
        self.drafter.bind_kernels()

    def move_sampling_to_card(self) -> None:
        super().move_sampling_to_card()
        device = self.compute_device
        if isinstance(self.sampler, SplitSampler):  # whose penalties read the drafts
            table = self.sampler.card.stages.drafts
        else:
            table = device.upload(np.zeros((self.max_num_reqs, self._max_drafts)), torch.int32)
        self.drafts = Drafts(device, table, self.vocab_size)
        self.model.newest_tokens = None if device.is_host else table.view(-1)

    def initialize_kv_cache(self, *args: object, **kwargs: object) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        self.drafter.initialize_kv_cache()

    def capture_decode_steps(self) -> None:
        super().capture_decode_steps()
        with torch.inference_mode():
            self.drafter.capture()

    @torch.inference_mode()
    def _dummy_run(self, num_tokens: int, **options: Any) -> tuple[Tensor | None, Tensor | None]:
        states: tuple[Tensor | None, Tensor | None] = super()._dummy_run(num_tokens, **options)
        num_reqs = min(num_tokens, self.max_num_reqs)
        batch = InputBatch.make_dummy(num_reqs, len(self._target.hidden_states), self.input_buffers)
        self.drafter.dummy_step(batch, self._target, options.get("is_profile", False))
        del self._target
        return states

    # Requests come and go.

    def finish_requests(self, scheduler_output: SchedulerOutput) -> None:
        finished = scheduler_output.finished_req_ids
        # Sorted, as each rank's drafter must learn the same from them.
        for req_id in sorted(finished.union(scheduler_output.preempted_req_ids or ())):
            if (slot := self.req_states.req_id_to_index.get(req_id)) is not None:
                self.drafter.remove_request(slot, is_finished=req_id in finished)
                self._has_grammar[slot] = False
        super().finish_requests(scheduler_output)

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        super().add_requests(scheduler_output)
        for new in scheduler_output.scheduled_new_reqs:
            slot = self.req_states.req_id_to_index[new.req_id]
            self.drafts.counts[slot] = 0
            self._has_grammar[slot] = new.sampling_params.structured_outputs is not None

    def update_requests(self, scheduler_output: SchedulerOutput) -> None:
        """Keep the true counts, as the asynchronous scheduler takes every draft for accepted."""
        cached, states = scheduler_output.scheduled_cached_reqs, self.req_states
        slots = [states.req_id_to_index[req_id] for req_id in cached.req_ids]
        counts = np.minimum(states.num_computed_tokens_np[slots], cached.num_computed_tokens)
        cached = replace(cached, num_computed_tokens=counts.tolist())
        super().update_requests(replace(scheduler_output, scheduled_cached_reqs=cached))

    # A step: prepare.

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, batch_req_state: BatchReqState
    ) -> InputBatch:
        self._scheduled = scheduler_output
        return super().prepare_inputs(scheduler_output, batch_req_state)

    def _prepare_sampling(self, batch: InputBatch) -> None:
        """Also put the drafts among the input ids. The scheduler says only how many there are."""
        scheduled = self._scheduled.scheduled_spec_decode_tokens
        num_drafts = np.array([len(scheduled.get(req_id, ())) for req_id in batch.req_ids])
        self._rows = rows_to_verify(batch, num_drafts)
        self._num_verified = np.minimum(num_drafts, self.drafts.counts[batch.idx_mapping_np])
        if scheduled:
            self._write_input_ids()
        super()._prepare_sampling(self._rows.batch)

    def _write_input_ids(self) -> None:
        rows = self._rows
        slots, positions = rows.batch.idx_mapping_np, rows.batch.seq_lens.numpy() - 1
        drafts = self.drafts.input_ids(slots, rows.numbers - 1)
        is_padding = rows.numbers > self._num_verified[rows.requests]
        ids = np.where(rows.numbers == 0, self._tokens[slots, positions], drafts)
        # Padding repeats the newest token, so that it is nothing that the request could not read.
        ids[is_padding] = ids[rows.starts[rows.requests[is_padding]]]
        rows.batch.input_ids.numpy()[rows.tokens] = ids

    # A step: forward.

    def forward(self, **inputs: Tensor | None) -> Tensor:
        states, aux = super().forward(**inputs), None
        gives_streams = getattr(self.get_model(), "gives_streams", False)  # DeepSeek-V4
        if gives_streams or self.vllm_config.speculative_config.uses_aux_hidden_states:
            width = self.model_config.get_hidden_size()
            states, aux = states[:, :width].contiguous(), states[:, width:]
        positions = inputs["positions"]
        assert positions is not None
        self._target = TargetStates(states, aux, positions)
        return states

    # A step: verify, and draft.

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        """Return each request's accepted drafts and the token after them, and draft again."""
        rows, slots = self._rows, input_batch.idx_mapping_np
        if grammar_output is not None and not self._scheduler_knows_drafts:
            # Its masks then allow anything after a draft, so none may stand.
            masked = indices_of(grammar_output.structured_output_request_ids, input_batch.req_ids)
            self._num_verified[masked] = 0
        by_row = self._sample_and_wait(
            hidden_states, rows.grammars(grammar_output, input_batch.req_ids)
        )
        drafts = self.drafts.on_host(has_waited=True)[slots]
        sampled = by_row.sampled_token_ids.numpy()[:, 0]
        tokens, num_accepted = rows.accept(sampled, drafts, self._settle_failures(input_batch))
        num_sampled = (1 + num_accepted) * by_row.num_sampled.numpy()[rows.starts[:-1]]
        num_rejected = rows.num_drafts - num_accepted
        is_kept = rows.numbers <= num_accepted[rows.requests]

        self._draft(input_batch, tokens, num_sampled, num_rejected)
        if isinstance(self.sampler, SplitSampler):
            after_drafts = is_kept & (rows.numbers > 0)
            self.sampler.count(rows.batch.idx_mapping_np[after_drafts], sampled[after_drafts])
        output = self._by_request(by_row, is_kept, tokens, num_sampled, num_rejected)
        return output, output.num_sampled, output.num_rejected

    def _sample_and_wait(self, states: Tensor, grammars: GrammarOutput | None) -> SamplerOutput:
        """Return every row's token on the host. Failures are noted under the rows' ids."""
        rows, sampler, results = self._rows, self.sampler, self._step.results
        slots = rows.batch.idx_mapping_np
        is_on_card = isinstance(sampler, SplitSampler) and not sampler.reads_drafts(slots)
        if rows.num_drafts.any() and not is_on_card:
            self.drafts.on_host()
            self._write_input_ids()
            positions, is_draft = rows.batch.seq_lens.numpy() - 1, rows.numbers > 0
            ids = rows.batch.input_ids.numpy()[rows.tokens]
            self._tokens[slots[is_draft], positions[is_draft]] = ids[is_draft]
        output = self._sample_rows(states, rows.batch, grammars)
        if results.from_card:
            found, results.from_card = results.from_card(), None
            output.sampled_token_ids, output.logprobs_tensors = found.tokens, found.logprobs
            results.non_finite |= found.non_finite
            self._barred.failures |= found.failures
        return output

    def _settle_failures(self, batch: InputBatch) -> np.ndarray:
        """Fail a request whose first row failed, and return how many drafts each may keep.

        A later row may lie past the request's end. So the output stops short of one that failed,
        and if the request goes on, that is its first row in the next step.
        """
        rows, results, limits = self._rows, self._step.results, self._num_verified.copy()
        failures, non_finite = self._barred.failures, results.non_finite
        if failed := [int(row) for row in non_finite | failures.keys()]:
            np.minimum.at(limits, rows.requests[failed], (rows.numbers[failed] - 1).clip(min=0))
            firsts = dict(zip(map(str, rows.starts), batch.req_ids, strict=False))
            results.non_finite = {firsts[row] for row in non_finite & firsts.keys()}
            self._barred.failures = {firsts[x]: failures[x] for x in failures.keys() & firsts}
        return limits

    def _by_request(
        self,
        by_row: SamplerOutput,
        is_kept: np.ndarray,
        tokens: np.ndarray,
        num_sampled: np.ndarray,
        num_rejected: np.ndarray,
    ) -> SamplerOutput:
        starts, logprobs, num_nans = self._rows.starts, by_row.logprobs_tensors, by_row.num_nans
        if logprobs is not None:
            logprobs = logprobs._replace(cu_num_generated_tokens=starts.tolist())
        if num_nans is not None:
            num_nans = torch.from_numpy(np.add.reduceat(num_nans.numpy() * is_kept, starts[:-1]))
        counts = (torch.from_numpy(x.astype(np.int32)) for x in (num_sampled, num_rejected))
        return SamplerOutput(torch.from_numpy(tokens), logprobs, num_nans, *counts)

    def _draft(
        self,
        batch: InputBatch,
        tokens: np.ndarray,
        num_sampled: np.ndarray,
        num_rejected: np.ndarray,
    ) -> None:
        slots, last = batch.idx_mapping_np, self._tokens.shape[1] - 1
        context_lens = batch.seq_lens.numpy() - num_rejected
        # vLLM appends the tokens too, but only after the connectors have finished the step.
        requests, numbers = flatten(num_sampled)
        positions = (context_lens + 1 - num_sampled)[requests] + numbers
        fits = positions <= last
        self._tokens[slots[requests[fits]], positions[fits]] = tokens[requests, numbers][fits]
        next_tokens = self._tokens[slots, context_lens.clip(max=last)]
        is_sampled = num_sampled > 0
        step = DraftStep(batch, self._target, num_rejected, context_lens, next_tokens, is_sampled)
        del self._target
        self.drafts.put(slots, self.drafter.propose(step), is_sampled * self._num_to_draft())
        self._scheduler_knows_drafts = False

    def _num_to_draft(self) -> int:
        is_dynamic = self.vllm_config.speculative_config.num_speculative_tokens_per_batch_size
        return int(self._scheduled.num_spec_tokens_to_schedule if is_dynamic else self._max_drafts)

    def _complete(self, output: ModelRunnerOutput) -> ModelRunnerOutput | StepOutput:
        if self._rows.num_drafts.any():  # or vLLM's metrics would count padding as drafts
            counts = self._num_verified.tolist()
            output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req = counts
        return super()._complete(output)

    def take_draft_token_ids(self) -> DraftTokenIds:
        """Tell the scheduler how many drafts each request has, and a grammar's which they are."""
        slots = self.req_states.req_id_to_index
        counts = self.drafts.counts.tolist()
        drafts = {req_id: [NO_DRAFT] * counts[slot] for req_id, slot in slots.items()}
        if self.model_config.is_hybrid and not self.compute_device.is_host:
            # Recurrent layers are replayed only if all requests have as many tokens.
            drafts = {req_id: [NO_DRAFT] * self._num_to_draft() for req_id in slots}
        for slot in np.flatnonzero(self._has_grammar).tolist():
            known = self.drafts.on_host()[slot, : counts[slot]].tolist()
            drafts[self.req_states.index_to_req_id[slot]][: len(known)] = known
        self._scheduler_knows_drafts = True
        return DraftTokenIds(list(drafts), list(drafts.values()))
