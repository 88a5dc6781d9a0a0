"""Drafts with a model that gives one token for each forward pass: MTP, EAGLE or a small model."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import set_forward_context

from ascend_overlay.devices.batch import ordinals
from ascend_overlay.devices.interface import Device
from ascend_overlay.runner.graphs.runner import DecodeStep
from ascend_overlay.runner.spec_decode.draft_attention import Blocks, DraftAttention
from ascend_overlay.runner.spec_decode.draft_graphs import DraftGraphs
from ascend_overlay.runner.spec_decode.drafter import Drafter, DraftStep, TargetStates
from ascend_overlay.runner.spec_decode.passes import LAST_DRAFT, DraftModel, Pass, Plan

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.cpu.input_batch import InputBatch

    from ascend_overlay.runner.model_runner import OverlayModelRunner


class AutoregressiveDrafter(Drafter):
    """Runs its model over the tokens that a step has added, and then once for each further draft.

    A model that reads the target's states gets the state at each position with the next token.
    After a step over positions 7 to 10 that rejects two, its first pass has the states at 7 and 8
    with the tokens at 8 and 9. One that stands alone has the tokens at 7, 8 and 9.
    """

    speculator: ClassVar[str]  # the class that vLLM would draft with, whose steps these are
    model_kind: ClassVar[type[DraftModel]] = DraftModel

    @classmethod
    def refusals(cls, config: "VllmConfig", device: Device) -> Iterator[str]:
        spec = config.speculative_config
        draft = spec.draft_model_config
        if (needed := spec.speculator_config.speculator_class.rpartition(".")[2]) != cls.speculator:
            advice = "Use another method or draft."
            if spec.use_multi_module_mtp():
                advice = "Set num_speculative_tokens to 1, which takes only its first MTP layer."
            yield f"{draft.model} drafts through vLLM's {needed}, which is not served. {advice}"
        target = config.model_config
        is_targets = spec.method == "mtp" and draft.model in (target.model, target.model_weights)
        if draft.quantization and not is_targets:
            yield f"The draft {draft.model} is quantized. Use an unquantized one."

    def __init__(self, runner: "OverlayModelRunner") -> None:
        super().__init__(runner)
        self.draft = self.model_kind(runner)
        self.model, self.layer_names = self.draft.model, self.draft.layer_names
        self._device = runner.compute_device
        self._reads_target: bool = self.config.uses_target_hidden_states
        # The most tokens that the first pass has for a request that decodes.
        self.max_decode_len = 1 + self.num_drafts + (not self._reads_target)
        self.graphs: DraftGraphs | None = None
        self._states_width = 0  # of the target's, as the profile shows it

    def bind_kernels(self) -> None:
        self.draft.bind_kernels(self.runner.resolver)

    def initialize_kv_cache(self) -> None:
        self.attention = DraftAttention(self.runner, self.layer_names)

    def capture(self) -> None:
        self.graphs = DraftGraphs.capture(self, self._states_width)

    def propose(self, step: DraftStep) -> Tensor:
        batch, blocks = step.batch, self.attention.blocks(step.batch.idx_mapping_np)
        query_lens = batch.num_scheduled_tokens - step.num_rejected
        context_lens = step.context_lens
        if not self._reads_target:
            has_slot = context_lens < blocks.capacity
            query_lens, context_lens = query_lens + has_slot, context_lens + has_slot
        rows, within = np.arange(batch.num_reqs).repeat(query_lens), ordinals(query_lens)
        read = (context_lens - query_lens)[rows] + within + self._reads_target
        history = self.runner.req_states.all_token_ids.numpy()
        # Only a request that has ended reads beyond the history.
        input_ids = history[batch.idx_mapping_np[rows], read.clip(max=history.shape[1] - 1)]
        plan = self.plan(blocks, input_ids, query_lens, context_lens)
        sources = batch.query_start_loc_np[rows] + within
        return self._launch(plan._replace(sources=sources), self._states(step.target))

    def dummy_step(self, batch: "InputBatch", target: TargetStates, is_profile: bool) -> None:
        states = self._states(target)
        if not is_profile:
            self._launch(self.padding_plan(), states)
            return
        self._states_width = 0 if states is None else states.shape[1]
        lengths = [batch.num_tokens] + [batch.num_reqs * n for n in self.later_pass_lens()]
        passes = [DecodeStep(np.zeros(n, np.int32), np.zeros(n, np.int32), ()) for n in lengths]
        self._run_eagerly(Plan(passes, np.arange(lengths[0]), np.arange(batch.num_reqs)), states)

    def later_pass_lens(self) -> list[int]:
        """Return how many tokens a request has in each pass after the first."""
        return [1] * (self.num_drafts - 1)

    def plan(
        self,
        blocks: Blocks,
        input_ids: np.ndarray,
        query_lens: np.ndarray,
        context_lens: np.ndarray,
    ) -> Plan:
        """Return the passes that begin with these tokens, which end each request's context."""
        input_ids = input_ids.clip(0, self.draft.vocab_size - 1)  # an image's id may be no token's
        last_tokens = query_lens.cumsum() - 1
        passes: list[DecodeStep] = []
        for _ in range(self.num_drafts):
            positions = (context_lens - query_lens).repeat(query_lens) + ordinals(query_lens)
            metadata = self.attention.build(blocks, query_lens, context_lens, self.max_decode_len)
            positions = positions.clip(max=self.runner.max_model_len - 1)  # the rotary table's end
            passes.append(DecodeStep(input_ids, positions, metadata))
            query_lens, context_lens = np.ones_like(query_lens), context_lens + 1
            input_ids = np.full_like(query_lens, LAST_DRAFT)
        return Plan(passes, np.arange(last_tokens[-1] + 1), last_tokens)

    def padding_plan(self) -> Plan:
        """Return passes whose one request is as good as padding: it has no block but block 0."""
        one = np.ones(1, np.int32)
        tables = [np.zeros((1, 1), np.int32) for _ in self.attention.groups]
        return self.plan(Blocks(tables, capacity=0 * one), 0 * one, one, one)

    def _states(self, target: TargetStates) -> Tensor | None:
        if not self._reads_target:
            return None
        auxiliary = target.aux_hidden_states
        return target.hidden_states if auxiliary is None else auxiliary

    def _launch(self, plan: Plan, states: Tensor | None) -> Tensor:
        if self.graphs and (drafts := self.graphs.replay(plan, states)) is not None:
            return drafts
        return self._run_eagerly(plan, states)

    def _run_eagerly(self, plan: Plan, states: Tensor | None) -> Tensor:
        def upload(array: np.ndarray) -> Tensor:
            return self._device.upload(array, torch.int32)

        passes: list[Pass] = []
        for input_ids, positions, metadata, _ in plan.passes:
            by_layer = self.attention.by_layer(metadata) if metadata else None
            config = self.runner.vllm_config
            context = set_forward_context(by_layer, config, len(input_ids), slot_mapping={})
            passes.append(Pass(None if passes else upload(input_ids), upload(positions), context))
        if states is not None:
            states = states.index_select(0, upload(plan.sources))
        return self.draft.run(passes, states, upload(plan.last_tokens))[0]
