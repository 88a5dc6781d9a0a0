"""Runs the host's decode steps from one trace, which serves any batch size.

Each layer's weights sweep the processor's caches, after which the Python between two matmuls takes
about as long as they do. TorchScript's interpreter makes the same calls without it.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.forward_context import BatchDescriptor

from ascend_overlay.logger import logger
from ascend_overlay.runner.attention.base import kv_connector_layer_hooks
from ascend_overlay.runner.distributed.consensus import TrialError, run_on_all_ranks
from ascend_overlay.runner.graphs.capture import require_agreement
from ascend_overlay.runner.graphs.example import Example
from ascend_overlay.runner.graphs.runner import DecodeStep, GraphRunner

_TRACED_REQUESTS = 3
_COMPARED_REQUESTS = (1, 5)
_READS = {"__array__", "__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}

_Trace = Callable[..., Tensor]


class _NoReads(TorchFunctionMode):
    """Refuses code that reads a tensor's values, as a trace would freeze what it made of them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS:
            raise TrialError("the model's code depends on its inputs' values")
        return func(*args, **kwargs or {})


class TracedRunner(GraphRunner):
    """Serves a model that has one group of layers, and takes only tokens, positions and slots."""

    _traces: Mapping[bool, _Trace] = {}  # by `has_lora`

    def max_requests(self) -> int:
        return self._runner.max_num_reqs if self._traces else 0

    def _run(
        self, descriptor: BatchDescriptor, step: DecodeStep, most_reqs: int | None
    ) -> Tensor | None:
        if (trace := self._traces.get(descriptor.num_active_loras > 0)) is None:
            return None
        if (arguments := self._arguments(step, descriptor.num_active_loras > 0)) is None:
            return None
        self.replayed_tokens = len(step.input_ids)
        with kv_connector_layer_hooks(self._layer_names):
            return _replay(trace, arguments)

    def _capture(self) -> None:
        runner = self._runner
        if (
            runner.model_config.enforce_eager
            or runner.model_config.quantization
            or runner.model_config.uses_mrope
            or runner.uses_inputs_embeds
            or runner.parallel_config.world_size_across_dp > 1
            or runner.resolver.roles_that_bar_graphs()
            or [support.can_trace for support in self._supports] != [True]
        ):
            return
        # A trace holds other tensors as constants, but these must be its inputs.
        self._held = [blocks for cache in runner.kv_caches for blocks in cache]
        self._held += [weight for weight in runner.get_model().parameters() if weight.is_mkldnn]
        self._held += runner.adapters.tensors() if runner.adapters else []
        cases = (False, True) if runner.adapters else (False,)
        self._traces = {x: run_on_all_ranks(partial(self._make_trace, x)) for x in cases}
        logger.info("Decode steps are replayed from a trace.")

    def _make_trace(self, has_lora: bool) -> _Trace:
        with closing(Example(self._runner, _TRACED_REQUESTS)) as example:
            arguments = self._arguments(example.step, has_lora)
            assert arguments is not None
            with _NoReads():
                self._traceable(has_lora, *arguments)
            with warnings.catch_warnings(action="ignore"):  # of sizes, which the trials below vary
                trace = torch.jit.trace(
                    lambda *x: self._traceable(has_lora, *x), arguments, check_trace=False
                )
        for num_reqs in _COMPARED_REQUESTS:
            with closing(Example(self._runner, num_reqs)) as example:
                self._compare(trace, example, has_lora)
        return trace

    def _compare(self, trace: _Trace, example: Example, has_lora: bool) -> None:
        arguments = self._arguments(example.step, has_lora)
        assert arguments is not None
        example.fill_blocks()
        found = _replay(trace, arguments)
        example.fill_blocks()
        expected = self._call_on_tokens(example.step.metadata, *arguments[: 2 + has_lora])
        require_agreement(found, expected, self._tolerance)

    def _arguments(self, step: DecodeStep, has_lora: bool) -> tuple[Tensor, ...] | None:
        if (backends := self._supports[0].prepare_for_trace(step.metadata[0])) is None:
            return None
        by_token = (step.input_ids, step.positions, step.lora_slots)[: 2 + has_lora]
        return *(torch.from_numpy(x).long() for x in by_token), *backends, *self._held

    def _traceable(self, has_lora: bool, *arguments: Tensor) -> Tensor:
        count = 2 + has_lora
        metadata = self._supports[0].build_from_trace(arguments[count : -len(self._held)])
        return self._call_on_tokens([metadata], *arguments[:count])

    def _call_on_tokens(
        self,
        metadata: Sequence[object],
        input_ids: Tensor,
        positions: Tensor,
        lora_slots: Tensor | None = None,
    ) -> Tensor:
        with self._outside_a_step(metadata, len(input_ids)):
            return self._runner.model.run(
                input_ids=input_ids,
                positions=positions,
                inputs_embeds=None,
                lora_slots=lora_slots,
                intermediate_tensors=None,
            )


def _replay(trace: _Trace, arguments: tuple[Tensor, ...]) -> Tensor:
    with torch.jit.optimized_execution(False):  # which would compile anew for each size
        return trace(*arguments)
