"""vLLM's Triton-free runner, with its bookkeeping on the host and the model on the device."""

from collections import deque
from collections.abc import Mapping
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.v1.worker.cpu.pooling_runner import PoolingRunner
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.shapes import ModelShape
from ascend_overlay.logger import logger
from ascend_overlay.runner.graphs.capture import TrialError, capture_sizes, run_on_all_ranks
from ascend_overlay.runner.graphs.cpu_trace import TracedRunner
from ascend_overlay.runner.graphs.npu_graph import NpuGraphRunner
from ascend_overlay.runner.graphs.runner import unsupported_reasons
from ascend_overlay.runner.layers.linear import move_poolers_to_host, prepack_weights
from ascend_overlay.runner.model_wrapper import ModelWrapper
from ascend_overlay.runner.overflow import OverflowDetector, is_marked, mark_last_tokens
from ascend_overlay.runner.sample.device_sampler import DeviceSampler
from ascend_overlay.runner.sample.request_failures import (
    BarredTokensCheck,
    LateInteractionByRequest,
    report_failures,
)
from ascend_overlay.runner.sample.sampler import SplitSampler, needs_the_host


class OverlayModelRunner(StandaloneCPUModelRunner):
    model: Any
    sampler: Any
    largest_step_bytes: int  # set by the worker, once profiled

    def __init__(self, vllm_config: VllmConfig, device: Device) -> None:
        # The base class reads its buffers through numpy, so they must be the host's.
        super().__init__(vllm_config, torch.device("cpu"))
        self._compute_device = device
        self._non_finite: set[str] = set()
        self._last_tokens: Tensor | None = None  # of each request, in a step with prefills
        self._barred, self._late_interaction = BarredTokensCheck(), LateInteractionByRequest()
        if self.pp_handler is not None:  # it passes sampled tokens on, which are the host's
            self.pp_handler.broadcast_group = get_pp_group().cpu_group
            # vLLM holds them back a step for each stage, which only its asynchronous scheduler
            # waits for. They have arrived by the next step.
            self.pp_handler.queue = deque([None])

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        super().load_model(*args, **kwargs)
        if self.sampler is not None:
            self.sampler.logits_processors.append(self._barred)
        if self.pooling_runner is not None:
            self.pooling_runner.late_interaction_runner = self._late_interaction
        device = self._compute_device.torch_device
        if not self.is_first_pp_rank:
            self.intermediate_tensors = self.model.make_empty_intermediate_tensors(
                batch_size=self.max_num_tokens, dtype=self.dtype, device=device
            )
        if self.is_pooling_model:
            move_poolers_to_host(self.model)
        self.model = ModelWrapper(self.model, device, self.is_pooling_model)
        if self.dtype == torch.float16 and not self._compute_device.is_host:  # which keeps inf
            detector = OverflowDetector(self.get_model(), self.model_config, self._compute_device)
            self.model.overflow_detector = detector
        if encoder := getattr(self.model_state, "encoder_runner", None):
            encoder.model, encoder.inputs_embeds = self.model, encoder.inputs_embeds.to(device)

    def prepack_weights(self) -> None:
        # A head in another dtype is cast at each call, which needs the plain layout.
        with_head = self.model_config.head_dtype == self.dtype
        prepack_weights(self.get_model(), self._compute_device, self.dtype, with_head)

    def move_sampling_to_card(self) -> None:
        device = self._compute_device
        if device.is_host or self.sampler is None or needs_the_host(self):
            return
        card = DeviceSampler(device, self.vocab_size)
        try:
            run_on_all_ranks(card.confirm)
        except TrialError as error:
            logger.warning("Sampling on the host, as the card's failed its trial: %s.", error)
            return
        card.capture(capture_sizes(self.vllm_config, device))
        self.sampler = SplitSampler(self.sampler, card)

    def prepare_decoding(self, shape: ModelShape, kernels: Mapping[str, str]) -> None:
        """Once there is a cache."""
        device = self._compute_device
        if self.is_pooling_model:
            return
        if found := ", ".join(unsupported_reasons(self, shape)):
            if capture_sizes(self.vllm_config, device):
                logger.info("Decode steps run eagerly, as no graph takes %s.", found)
            return
        self.model.decoder = (TracedRunner if device.is_host else NpuGraphRunner)(
            self, device, shape
        )
        self.model.decoder.record(kernels)

    def get_model(self) -> nn.Module:
        return self.model.inner

    def get_supported_tasks(self) -> tuple[str, ...]:
        if self.is_pooling_model:  # the base class would ask our wrapper
            return tuple(PoolingRunner.get_supported_tasks(self.get_model()))
        return super().get_supported_tasks()

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        # The base class keeps only the host's caches, and would copy no block on a card.
        layers = self.compilation_config.static_forward_context
        groups = self.kv_cache_config.kv_cache_groups
        self.kv_caches = [layers[name].kv_cache for group in groups for name in group.layer_names]
        self._init_kv_zero_meta()  # in any model, for the blocks of a request that overflowed

    def prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        batch = super().prepare_inputs(*args, **kwargs)
        if isinstance(self.sampler, SplitSampler):
            self.sampler.prepare(batch)
        self._last_tokens = None
        if self.sampler and self.model.overflow_detector and batch.num_tokens > batch.num_reqs:
            # Now, as a copy to the card after the model's launch would wait for it.
            self._last_tokens = batch.logits_indices.to(self._compute_device.torch_device)
        return batch

    def prepare_attn(self, input_batch: Any) -> tuple[tuple[Tensor, ...], Tensor]:
        """With tables as wide as this batch needs. vLLM's clears room for the longest context."""
        tables, requests = self.block_tables, input_batch.idx_mapping
        counts = tables.num_blocks_np[:, input_batch.idx_mapping_np]
        narrow = tuple(torch.from_numpy(np.empty((len(x), x.max()), np.int32)) for x in counts)
        computed = self.req_states.num_computed_tokens
        tokens = input_batch.query_start_loc, input_batch.positions, input_batch.num_tokens
        return (
            tables.gather_block_tables(requests, len(requests), narrow, computed),
            tables.compute_slot_mappings(requests, *tokens),
        )

    def sample(self, hidden_states: Tensor, input_batch: Any, grammar_output: Any) -> Any:
        self._non_finite, sampler = set(), self.sampler
        if self._last_tokens is not None:
            mark_last_tokens(hidden_states, self._last_tokens)
        if not isinstance(sampler, SplitSampler) or not len(rows := sampler.card_rows):
            output = self._sample_on_host(hidden_states, input_batch, grammar_output)
            return output, output.num_sampled, output.num_rejected
        last = hidden_states
        if len(rows) < len(hidden_states):
            last = hidden_states[input_batch.logits_indices[rows]]
        sampled = sampler.draw(self.model.inner.compute_logits(last), last)
        self._note_non_finite(input_batch, rows[~sampled.finite.numpy()])
        from_host = None
        if len(sampler.host_rows):
            part = sampler.host_part(input_batch)
            from_host = self._sample_on_host(hidden_states, part, grammar_output)
        output = sampler.output(input_batch, sampled, from_host)
        return output, output.num_sampled, output.num_rejected

    def _sample_on_host(self, hidden_states: Tensor, batch: Any, grammar_output: Any) -> Any:
        output, *_ = super().sample(hidden_states, batch, grammar_output)
        self._barred.note_failures(batch, output.num_sampled)
        self._note_non_finite(batch, np.flatnonzero(~self.model.last_logits_finite.numpy()))
        return output

    def _note_non_finite(self, batch: Any, rows: np.ndarray) -> None:
        self._non_finite.update(batch.req_ids[row] for row in rows)

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Marks the requests whose logits were not finite, for the scheduler to fail."""
        output = super().sample_tokens(grammar_output)
        report_failures(output, self._barred.failures)
        if output is not None and (failed := self._non_finite | _non_finite_prompts(output)):
            output.num_nans_in_logits = (output.num_nans_in_logits or {}) | dict.fromkeys(failed, 1)
        return output

    def pool(self) -> Any:
        state = self.execute_model_state
        output = super().pool()
        if output is not None and output.pooler_output:
            results = zip(output.req_ids, output.pooler_output, strict=True)
            failed = [name for name, x in results if x is not None and not x.isfinite().all()]
            if self.model.overflow_detector:
                marked = is_marked(state.hidden_states).flatten().numpy()
                starts = state.input_batch.query_start_loc_np[:-1]
                failed += compress(output.req_ids, np.logical_or.reduceat(marked, starts))
            output.num_nans_in_logits = dict.fromkeys(failed, 1)
            report_failures(output, self._late_interaction.failures)
        return output


def _non_finite_prompts(output: Any) -> set[str]:
    scores = {request: found.logprobs for request, found in output.prompt_logprobs_dict.items()}
    failed = {request for request, values in scores.items() if not values.isfinite().all()}
    # These are padded with -inf.
    chosen = output.prompt_token_id_logprobs_dict.items()
    return failed | {request for request, values in chosen if not (values < torch.inf).all()}
