"""Defines the worker that `verify` gives vLLM. It runs fixed tokens, and keeps what they give."""

from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.cpu.input_batch import BatchReqState, InputBatch
from vllm.v1.worker.cpu.sampler import SamplerOutput

from ascend_overlay.devices.selection import current_device
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.graphs.npu_graph import NpuGraphRunner
from ascend_overlay.runner.model_runner import OverlayModelRunner
from ascend_overlay.runner.worker import OverlayWorker
from ascend_overlay.verify.hooks import ModuleHooks
from ascend_overlay.verify.layers import Comparer, Recorder, row_errors
from ascend_overlay.verify.requests import CHUNKED_PREFILL, DECODE, PREFILL, FixedRequest
from ascend_overlay.verify.verdict import HUGE, LayerError, TokenError

_LOGIT_ROWS = 128  # at a time

_RESCALING_LAYERS = ("DeepseekV2DecoderLayer", "OpenPanguDecoderLayer")


class Pass(StrEnum):
    """Names one run of the requests. The card makes the first two, and the host the others."""

    SERVED = "served"  # with graphs, and no hook that could hide a fault by waiting for the card
    RECORDED = "recorded"
    REFERENCE = "reference"  # on its own
    COMPARED = "compared"  # from the card's tensors


class WorkerFacts(NamedTuple):
    kernels: dict[str, str]
    warnings: list[str]
    weight_bytes: int
    narrow_bytes: int  # of those, in 16-bit floats
    rescales_in_float16: bool = False  # vLLM then divides the residual stream, against overflow


class _Step(NamedTuple):
    number: int
    phases: list[str]  # of each token
    rows: list[list[int]]  # each token's request and position
    next_tokens: Tensor


class VerifyingRunner(OverlayModelRunner):
    _pass: Pass | None = None  # during start-up
    _hooks: ModuleHooks | None = None

    def begin_pass(self, kind: Pass, requests: list[FixedRequest], folder: Path) -> None:
        self._pass, self._requests, self._folder, self._num_steps = kind, requests, folder, 0
        self.comparer = Comparer()
        if kind in (Pass.SERVED, Pass.REFERENCE):
            self.token_errors: list[TokenError] = []
            self.get_model().register_forward_pre_hook(self._note_eager_step)
            return
        self._hooks = ModuleHooks(self.get_model())
        if isinstance(self.graph_runner, NpuGraphRunner):
            self.graph_runner.graphs = {}  # so that it launches the graphs' kernels one by one
        else:
            self.graph_runner = None

    def prepare_inputs(
        self, scheduler_output: SchedulerOutput, batch_req_state: BatchReqState
    ) -> InputBatch:
        """Also put the fixed tokens in the place of the sampled ones."""
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        if self._pass is None:
            return batch
        starts = batch.query_start_loc_np[: batch.num_reqs + 1]
        numbers = [int(name.partition("-")[0]) for name in batch.req_ids]  # vLLM adds a suffix
        positions = batch.positions.numpy()[: batch.num_tokens]
        rows = np.stack((np.repeat(numbers, np.diff(starts)), positions), 1).tolist()
        pairs = torch.tensor([self._requests[n].tokens[at : at + 2] for n, at in rows])
        batch.input_ids[: len(rows)] = pairs[:, 0]
        prefill = CHUNKED_PREFILL if positions[starts[:-1]].any() else PREFILL
        phases = [prefill if at < self._requests[n].prompt_len else DECODE for n, at in rows]
        self._fixed = _Step(self._num_steps, phases, rows, pairs[:, 1:])
        self._num_steps += 1
        return batch

    def forward(self, **inputs: Tensor | None) -> Tensor:
        if self._pass is None:
            return super().forward(**inputs)
        self._was_replayed, recorder = True, Recorder()
        if self._pass is Pass.COMPARED:
            self.comparer.begin_step(self._load("layers"), self._fixed.phases)
        if self._hooks:
            visit = self.comparer if self._pass is Pass.COMPARED else recorder
            self._hooks.begin_step(visit, len(self._fixed.rows))
        output = super().forward(**inputs)
        if self.is_last_pp_rank:
            self._note_answers(output[: len(self._fixed.rows)])
        if self._hooks:
            self._hooks.visit = None
        if self._pass is Pass.RECORDED:
            self._save("layers", recorder.tensors)
        return output

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        """Sample from zeros, as the tokens go unused and a NaN would end its request early."""
        states = hidden_states if self._pass is None else torch.zeros_like(hidden_states)
        return super().sample(states, input_batch, grammar_output)

    def _note_eager_step(self, *_: object) -> None:
        self._was_replayed = False

    def _note_answers(self, hidden_states: Tensor) -> None:
        states = hidden_states.to("cpu", copy=True)
        parts = (x.split(_LOGIT_ROWS) for x in (hidden_states, self._fixed.next_tokens))
        logprobs = torch.cat(
            [
                self.model.compute_logits(rows).log_softmax(-1).gather(1, tokens)[:, 0]
                for rows, tokens in zip(*parts, strict=True)
            ]
        )
        if get_tp_group().rank_in_group:
            return
        if self._pass is Pass.SERVED:
            self._save(Pass.SERVED, (states, logprobs, self._was_replayed))
        elif self._pass is Pass.RECORDED:
            self._save(Pass.RECORDED, states)
        elif self._pass is Pass.REFERENCE:
            served, theirs, was_replayed = self._load(Pass.SERVED)
            errors = (
                (theirs - logprobs).abs().nan_to_num(HUGE, HUGE),
                row_errors(served, states),
                row_errors(self._load(Pass.RECORDED), states),
            )
            for phase, *each in zip(self._fixed.phases, *(x.tolist() for x in errors), strict=True):
                self.token_errors.append(TokenError(phase, was_replayed, *each))

    def _path(self, name: str) -> Path:
        worker = f"{get_pp_group().rank_in_group}-{get_tp_group().rank_in_group}"
        return self._folder / f"{name}-{worker}-{self._fixed.number}.pt"

    def _save(self, name: str, value: object) -> None:
        try:
            torch.save((self._fixed.rows, value), self._path(name))
        except (OSError, RuntimeError) as error:
            raise OverlayError(
                f"The card's tensors cannot be written to {self._folder.parent} ({error}). Set "
                "TMPDIR to a folder with more room, or lower --context."
            ) from None

    def _load(self, name: str) -> Any:
        path = self._path(name)
        rows, value = torch.load(path, mmap=True) if path.exists() else (None, None)
        if rows != self._fixed.rows:
            raise OverlayError(
                "The card and the host divided the requests into different steps, as happens when "
                "a cache cannot hold them all. Give the cache more memory, or lower --context."
            )
        return value


class VerifyingWorker(OverlayWorker):
    model_runner: VerifyingRunner

    def _make_model_runner(self) -> VerifyingRunner:
        return VerifyingRunner(self.vllm_config, self._make_resolver())

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        before = current_device().memory().held
        super().load_model(load_dummy_weights=load_dummy_weights)
        self._weight_bytes = current_device().memory().held - before

    def facts(self) -> WorkerFacts:
        resolver = self.model_runner.resolver
        narrow = sum(x.nbytes for x in self.get_model().parameters() if x.element_size() == 2)
        rescales = any(
            type(x).__name__ in _RESCALING_LAYERS and x.routed_scaling_factor not in (None, 1)
            for x in self.get_model().modules()
        )
        return WorkerFacts(
            resolver.names(), resolver.warnings, self._weight_bytes, narrow, rescales
        )

    def begin_pass(self, kind: Pass, requests: list[FixedRequest], folder: Path) -> None:
        self.model_runner.begin_pass(kind, requests, folder)

    def errors(self) -> tuple[list[LayerError], list[TokenError]]:
        runner = self.model_runner
        return list(runner.comparer.errors(get_pp_group().rank_in_group)), runner.token_errors
