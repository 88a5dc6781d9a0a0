"""Runs the host's decode steps from one trace, which serves any batch size.

Each layer's weights sweep the processor's caches, after which the Python between two matmuls takes
about as long as they do. TorchScript's interpreter makes the same calls without it.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.forward_context import BatchDescriptor

from ascend_overlay.logger import logger
from ascend_overlay.runner.attention.base import kv_connector_layer_hooks
from ascend_overlay.runner.distributed.consensus import TrialError, run_on_all_ranks
from ascend_overlay.runner.graphs.capture import require_agreement
from ascend_overlay.runner.graphs.runner import GraphRunner

_TRACED_TOKENS = 3
_COMPARED_TOKENS = (1, 5)
_READS = {"__array__", "__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}

_Trace = Callable[..., Tensor]


class _NoReads(TorchFunctionMode):
    """Refuses code that reads a tensor's values, as a trace would freeze what it made of them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS:
            raise TrialError("the model's code depends on its inputs' values")
        return func(*args, **kwargs or {})


class TracedRunner(GraphRunner):
    _trace: _Trace | None = None

    def _run(
        self,
        descriptor: BatchDescriptor,
        input_ids: np.ndarray,
        positions: np.ndarray,
        metadata: object,
    ) -> Tensor | None:
        if self._trace is None or descriptor != self._descriptor(descriptor.num_reqs):
            return None
        if (arguments := self._arguments(input_ids, positions, metadata)) is None:
            return None
        with kv_connector_layer_hooks(self._layer_names):
            return _replay(self._trace, arguments)

    def _capture(self) -> None:
        runner = self._runner
        if (
            runner.model_config.enforce_eager
            or runner.model_config.quantization
            or runner.parallel_config.tensor_parallel_size > 1
            or runner.resolver.roles_that_bar_graphs()
            or not self._support.can_trace
        ):
            return
        # A trace holds other tensors as constants, but these must be its inputs.
        self._held = [blocks for cache in runner.kv_caches for blocks in cache]
        self._held += [weight for weight in runner.get_model().parameters() if weight.is_mkldnn]
        self._trace = run_on_all_ranks(self._make_trace)
        logger.info("Decode steps are replayed from a trace.")

    def _make_trace(self) -> _Trace:
        input_ids, example = self._example(_TRACED_TOKENS)
        arguments = self._arguments(input_ids, example.positions, example.metadata)
        assert arguments is not None
        with _NoReads():
            self._traceable(*arguments)
        with warnings.catch_warnings(action="ignore"):  # of sizes, which the trials below vary
            trace = torch.jit.trace(lambda *x: self._traceable(*x), arguments, check_trace=False)
        for num_tokens in _COMPARED_TOKENS:
            self._compare(trace, num_tokens)
        return trace

    def _compare(self, trace: _Trace, num_tokens: int) -> None:
        input_ids, example = self._example(num_tokens)
        arguments = self._arguments(input_ids, example.positions, example.metadata)
        assert arguments is not None
        self._zero_blocks(example)
        found = _replay(trace, arguments)
        self._zero_blocks(example)
        expected = self._call_outside_a_step(example.metadata, arguments[0], arguments[1])
        require_agreement(found, expected, self._tolerance)

    def _arguments(
        self, input_ids: np.ndarray, positions: np.ndarray, metadata: object
    ) -> tuple[Tensor, ...] | None:
        if (backends := self._support.prepare_for_trace(metadata)) is None:
            return None
        ours = (torch.from_numpy(x).long() for x in (input_ids, positions))
        return *ours, *backends, *self._held

    def _traceable(self, input_ids: Tensor, positions: Tensor, *rest: Tensor) -> Tensor:
        metadata = self._support.build_from_trace(rest[: -len(self._held)])
        return self._call_outside_a_step(metadata, input_ids, positions)


def _replay(trace: _Trace, arguments: tuple[Tensor, ...]) -> Tensor:
    with torch.jit.optimized_execution(False):  # which would compile anew for each size
        return trace(*arguments)
