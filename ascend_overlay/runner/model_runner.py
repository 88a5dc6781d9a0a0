"""Runs each step, with vLLM's Triton-free bookkeeping on the host and the model on the device.

vLLM's `execute_model` calls `prepare_inputs`, `prepare_attn`, the attention backends' builders and
then `forward`. Its `sample_tokens` calls `sample`. They stand below in that order. None of them
waits for a card, unless the host is to sample: a step's one wait is in `StepOutput.get_output`.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch
from vllm.v1.worker.cpu.pooling_runner import PoolingRunner
from vllm.v1.worker.cpu.pp_utils import PPHandler
from vllm.v1.worker.cpu.sampler import CPUSampler, SamplerOutput
from vllm.v1.worker.cpu.standalone_model_runner import ExecuteModelState, StandaloneCPUModelRunner
from vllm.v1.worker.dp_utils import skip_dp_coordination

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.verification.confirm import KernelResolver
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.distributed.data_parallel import agree_on_step
from ascend_overlay.runner.distributed.token_relay import TokenRelay
from ascend_overlay.runner.graphs.cpu_trace import TracedRunner
from ascend_overlay.runner.graphs.npu_graph import NpuGraphRunner
from ascend_overlay.runner.graphs.runner import GraphRunner, attention_groups
from ascend_overlay.runner.lora.adapters import Adapters
from ascend_overlay.runner.metrics import step_stat
from ascend_overlay.runner.model_wrapper import ModelWrapper
from ascend_overlay.runner.overflow import mark_last_tokens, marked_requests
from ascend_overlay.runner.prompt_embeds import PromptEmbeds
from ascend_overlay.runner.sample.custom_processors import CustomProcessors
from ascend_overlay.runner.sample.request_failures import (
    BarredTokensCheck,
    LateInteractionByRequest,
    non_finite_prompt_logprobs,
)
from ascend_overlay.runner.sample.sampler import SamplingPlan, SplitSampler, split_sampler
from ascend_overlay.runner.step_output import StepOutput, StepResults
from ascend_overlay.runner.token_feedback import TokenHistory, placeholders


@dataclass
class _StepState:
    """Holds what the parts of one step hand on to each other, as vLLM calls them one by one."""

    results: StepResults
    sampling: SamplingPlan | None = None  # None if the host samples every request
    last_tokens: Tensor | None = None  # of each request, on the device, if there are prefills


class OverlayModelRunner(StandaloneCPUModelRunner):
    model: ModelWrapper
    sampler: CPUSampler | SplitSampler | None
    pp_handler: PPHandler | TokenRelay | None
    execute_model_state: ExecuteModelState  # or None, between steps
    largest_step_bytes = 0  # set by the worker, once profiled
    custom_processors: CustomProcessors | None = None  # set by the patch of that name
    prompt_embeds: PromptEmbeds | None = None
    _step: _StepState
    _is_idle = False  # in a dummy step
    _barred: BarredTokensCheck
    _late_interaction: LateInteractionByRequest

    def __init__(self, vllm_config: VllmConfig, resolver: KernelResolver) -> None:
        # The base class reads its buffers through numpy, so they must be the host's.
        super().__init__(vllm_config, torch.device("cpu"))
        self.resolver = resolver
        self.compute_device: Device = resolver.device
        self.graph_runner: GraphRunner | None = None
        self.adapters = Adapters(vllm_config, resolver.device) if self.lora_config else None
        self._history = TokenHistory(self.req_states)
        if self.pp_handler is not None:
            self.pp_handler = TokenRelay(self.pp_handler, self._history, self.compute_device)

    # Start-up, in the order in which the worker calls.

    def load_model(self, *args: object, **kwargs: object) -> None:
        super().load_model(*args, **kwargs)
        # The patch `request-failures` has installed these two.
        if self.sampler is not None:
            self._barred = self.sampler.logits_processors[-1]  # type: ignore[union-attr]
        if self.pooling_runner is not None:
            self._late_interaction = self.pooling_runner.late_interaction_runner
        device = self.compute_device.torch_device
        self.model = ModelWrapper(self.model, self.compute_device, self.forward)
        if self.model_config.enable_prompt_embeds and self.is_first_pp_rank:
            self.prompt_embeds = PromptEmbeds(self.model, self.compute_device)
        if not self.is_first_pp_rank:
            self.intermediate_tensors = self.model.inner.make_empty_intermediate_tensors(
                batch_size=self.max_num_tokens, dtype=self.dtype, device=device
            )

    def load_lora_model(self, model: nn.Module, *args: object) -> nn.Module:
        assert self.adapters is not None
        self.adapters.create_slots(model)
        self.lora_manager = self.adapters.manager
        return model

    def bind_kernels(self) -> None:
        """Confirm the model's kernels, and lay its weights out for them."""
        self.model.bind_kernels(self.model_config, self.resolver)
        if self.adapters:
            self.adapters.attach()
            self.model.adapters = self.adapters

    def move_sampling_to_card(self) -> None:
        """Sample on the card from now on, if the server's flags and the card's trial allow it."""
        if self.sampler is not None and not self.compute_device.is_host:
            self.sampler = split_sampler(self.sampler, self.vllm_config, self.resolver)
        if isinstance(self.sampler, SplitSampler) and self.scheduler_config.async_scheduling:
            self.model.newest_tokens = self.sampler.newest_tokens

    def initialize_kv_cache(self, *args: object, **kwargs: object) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        # The base class keeps only the host's caches, and would copy no block on a card.
        layers = self.compilation_config.static_forward_context
        groups = self.kv_cache_config.kv_cache_groups
        self.kv_caches = [layers[name].kv_cache for group in groups for name in group.layer_names]
        self._init_kv_zero_meta()  # in any model, for the blocks of a request that overflowed

    def capture_decode_steps(self) -> None:
        """Capture graphs on a card, or a trace on the host, while the cache is still empty."""
        if not self.is_pooling_model:
            kind = TracedRunner if self.compute_device.is_host else NpuGraphRunner
            self.graph_runner = kind(self)
            if self.adapters:
                self.adapters.make_up_one()
            self.graph_runner.capture()

    def get_model(self) -> nn.Module:
        return self.model.inner

    def get_supported_tasks(self) -> tuple[str, ...]:
        if self.is_pooling_model:  # the base class would ask our wrapper
            return tuple(PoolingRunner.get_supported_tasks(self.get_model()))
        return super().get_supported_tasks()

    # Sleep and new weights, for which the worker drops its runner.

    def finish_steps(self) -> None:
        """Wait for the steps that have been launched, and for their tokens."""
        self._history.mend()
        self.compute_device.synchronize()

    def successor(self) -> Self:
        """Return a runner with no model, which knows what start-up has confirmed and measured."""
        runner = type(self)(self.vllm_config, self.resolver)
        runner.largest_step_bytes = self.largest_step_bytes
        if runner.adapters and self.adapters:
            runner.adapters.inherit(self.adapters)
        return runner

    def reload_weights(self, *args: object, **kwargs: object) -> NoReturn:
        raise OverlayError("Call reload_weights on the worker, which builds a new model runner.")

    # A step: prepare.

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with skip_dp_coordination():  # `forward` does it, once it knows whether a graph would do
            return super().execute_model(*args, **kwargs)

    def _dummy_run(self, num_tokens: int, **options: Any) -> tuple[Tensor | None, Tensor | None]:
        """Profile as vLLM does, or let an idle engine's experts serve the other engines' step.

        vLLM's own dummy step would wait for the card, and hold up the others' next launch.
        """
        if options.get("is_profile"):
            return super()._dummy_run(num_tokens, **options)
        step = SchedulerOutput.make_empty()
        step.num_scheduled_tokens, step.total_num_scheduled_tokens = {"idle": 1}, 1
        self.kv_connector.set_disabled(True)
        self._is_idle = True
        try:
            self.execute_model(
                step, self.intermediate_tensors, dummy_run=True, skip_attn_for_dummy_run=True
            )
        finally:
            self.kv_connector.set_disabled(False)
            self._is_idle, self.execute_model_state = False, None
        return None, None

    def maybe_dummy_run_with_lora(
        self, config: object, num_scheduled_tokens: np.ndarray, **options: object
    ) -> AbstractContextManager[None]:
        """Profile with empty slots, as a step takes the same memory whatever they hold."""
        num_tokens = int(num_scheduled_tokens.sum())
        return self.adapters.profiling(num_tokens) if self.adapters else nullcontext()

    def add_requests(self, scheduler_output: SchedulerOutput) -> None:
        arriving = scheduler_output.scheduled_new_reqs
        if self.custom_processors:
            self.custom_processors.expect(arriving)
        super().add_requests(scheduler_output)
        if self.custom_processors:
            self.custom_processors.apply_staged_writes()
        if self.prompt_embeds:
            self.prompt_embeds.update(scheduler_output.finished_req_ids, arriving)
        slots = self.req_states.req_id_to_index
        self._history.forget(slots[new.req_id] for new in arriving)

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, batch_req_state: BatchReqState
    ) -> InputBatch:
        """Also mend the history, and copy what sampling needs to the card."""
        if self.model.newest_tokens is not None:
            self._history.mend(keep=1)  # the sampler reads all but each request's newest token
        else:
            is_decode = ~batch_req_state.is_prefilling_np
            self._history.mend_for(batch_req_state.idx_mapping_np[is_decode])
            self._history.mend(keep=self.vllm_config.max_concurrent_batches)
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        self._step = _StepState(StepResults(batch))
        self._prepare_sampling(batch)
        return batch

    def _prepare_sampling(self, batch: InputBatch) -> None:
        if isinstance(self.sampler, SplitSampler):
            self._step.sampling = self.sampler.prepare(batch)
        if self.sampler and not self.compute_device.is_host and batch.num_tokens > batch.num_reqs:
            rows = batch.logits_indices.numpy()
            self._step.last_tokens = self.compute_device.upload(rows, torch.int64)

    def prepare_attn(self, input_batch: InputBatch) -> tuple[tuple[Tensor, ...], Tensor]:
        """Gather block tables as wide as this batch needs, not as the longest context would."""
        for group in attention_groups(self):
            group.get_metadata_builder(0).note_requests(input_batch)
        tables, requests = self.block_tables, input_batch.idx_mapping
        counts = tables.num_blocks_np[:, input_batch.idx_mapping_np]
        narrow = tuple(torch.from_numpy(np.empty((len(x), x.max()), np.int32)) for x in counts)
        computed = self.req_states.num_computed_tokens
        gathered = tables.gather_block_tables(requests, len(requests), narrow, computed)
        self._step.results.block_tables = list(zip(gathered, tables.block_sizes, strict=True))
        slot_mappings = tables.compute_slot_mappings(
            requests, input_batch.query_start_loc, input_batch.positions, input_batch.num_tokens
        )
        return gathered, slot_mappings

    def _set_active_loras(
        self, by_logit: tuple[int, ...], by_token: tuple[int, ...], requests: set[LoRARequest]
    ) -> None:
        assert self.adapters is not None
        self.adapters.activate(by_token, requests)

    # A step: forward.

    def forward(self, **inputs: Tensor | None) -> Tensor:
        """Return the hidden states. They stay on the device, unless the host is to pool them."""
        if self.prompt_embeds and self.prompt_embeds.has_any and not self._is_idle:
            inputs = self.prompt_embeds.put_into(inputs, self._step.results.batch)
        if self.adapters:
            inputs["lora_slots"] = self.adapters.take_slots()
        if self.graph_runner is None:
            agree_on_step(None)
        else:
            batch = None if self._is_idle else self._step.results.batch
            if (replayed := self.graph_runner.run(inputs, batch)) is not None:
                return replayed
        to_device = self.compute_device.to_device
        output = self.model.run(
            **{name: to_device(x) if isinstance(x, Tensor) else x for name, x in inputs.items()}
        )
        is_pooled = self.is_pooling_model and self.is_last_pp_rank and not self._is_idle
        return output.cpu() if is_pooled else output

    # A step: sample, or pool.

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        """Leave placeholders for the card's tokens, which `StepOutput` and the history await."""
        output = self._sample_rows(hidden_states, input_batch, grammar_output)
        if from_card := self._step.results.from_card:
            self._history.expect(lambda: from_card().tokens, input_batch)
        return output, output.num_sampled, output.num_rejected

    def _sample_rows(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> SamplerOutput:
        """Sample on the card for the requests that allow it, and through vLLM for the rest."""
        plan, sampler = self._step.sampling, self.sampler
        if self._step.last_tokens is not None and self.model.overflow_detector:
            mark_last_tokens(hidden_states, self._step.last_tokens)
        if plan is None or not isinstance(sampler, SplitSampler):
            return self._sample_on_host(hidden_states, input_batch, grammar_output)

        last = hidden_states
        if self._step.last_tokens is not None:
            last = hidden_states.index_select(0, self._step.last_tokens)
        launched = sampler.launch(plan, self.model.inner.compute_logits(last), last, grammar_output)
        report, read = self.compute_device.download(launched.report), launched.read
        from_card = cache(lambda: read(report()))
        if len(plan.host_rows):
            self._history.mend()
            part = plan.host_part(input_batch)
            from_host = self._sample_on_host(
                hidden_states, part, plan.host_grammars(grammar_output)
            )
            merged = sampler.merge(plan, from_card(), from_host)
            from_card = cache(lambda: merged)
        self._step.results.from_card = from_card
        return plan.output(placeholders(input_batch.idx_mapping_np))

    def _sample_on_host(
        self, hidden_states: Tensor, batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> SamplerOutput:
        with self.model.noting_non_finite_rows() as rows:
            output, *_ = super().sample(hidden_states, batch, grammar_output)
        self._step.results.non_finite.update(batch.req_ids[row] for row in rows)
        self._barred.note_failures(batch, output, grammar_output)
        return output

    def sample_tokens(
        self, grammar_output: GrammarOutput | None
    ) -> ModelRunnerOutput | StepOutput | None:
        """Return the step's output. When scheduling is asynchronous, vLLM completes it later."""
        output = super().sample_tokens(grammar_output)
        if output is None or not self.is_last_pp_rank:
            return output
        return self._complete(output)

    def _complete(self, output: ModelRunnerOutput) -> ModelRunnerOutput | StepOutput:
        results = self._step.results
        results.non_finite |= non_finite_prompt_logprobs(output)
        results.failures, self._barred.failures = self._barred.failures, {}
        output.cudagraph_stats = step_stat(self, results.batch)
        pending = StepOutput(output, results)
        return pending if self.scheduler_config.async_scheduling else pending.get_output()

    def pool(self) -> ModelRunnerOutput | None:
        """Also flag the requests that the scheduler must fail."""
        state = self.execute_model_state
        output = super().pool()
        if output is None or not output.pooler_output:
            return output
        is_bad = [x is not None and not x.isfinite().all() for x in output.pooler_output]
        if self.model.overflow_detector:
            starts = state.input_batch.query_start_loc_np
            is_bad = list(marked_requests(state.hidden_states, starts) | is_bad)
        results = self._step.results
        results.non_finite.update(compress(output.req_ids, is_bad))
        results.failures, self._late_interaction.failures = self._late_interaction.failures, {}
        output.cudagraph_stats = step_stat(self, results.batch)
        return StepOutput(output, results).get_output()
