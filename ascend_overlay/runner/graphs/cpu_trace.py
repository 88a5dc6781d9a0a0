"""The host's decode steps, from one trace that serves any batch.

Each layer's weights sweep the processor's caches, after which the Python between two matmuls takes
about as long as they do. TorchScript's interpreter makes the same calls without it.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.cpu import attention as host_attention
from ascend_overlay.devices.kernels import AttentionInputs
from ascend_overlay.devices.verification.confirm import TOLERANCE
from ascend_overlay.logger import logger
from ascend_overlay.runner.attention.connector_hooks import kv_connector_layer_hooks
from ascend_overlay.runner.attention.paged_metadata import AttentionMetadata
from ascend_overlay.runner.graphs.capture import TrialError, require_agreement, run_on_all_ranks
from ascend_overlay.runner.graphs.runner import GraphRunner

_TRACED_ROWS, _COMPARED_ROWS = 3, (1, 5)
_READS = {"__array__", "__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}


class _Step(NamedTuple):
    """Stands in for an AttentionMetadata, with nothing but tensors."""

    slots: Tensor
    scores: host_attention.Scores
    write_cache: Callable[..., None]

    def run(self, inputs: AttentionInputs, window: int | None = None) -> None:
        self.write_cache(inputs.key, inputs.value, inputs.cache, self.slots)
        self.scores.attend(inputs)


class _NoReads(TorchFunctionMode):
    """A trace would freeze whatever Python made of a tensor's values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READS:
            raise TrialError("the model's code depends on its inputs' values")
        return func(*args, **kwargs or {})


class TracedRunner(GraphRunner):
    _trace: Callable[..., Tensor] | None = None

    def _decode(self, tokens: np.ndarray, slots: np.ndarray, batch: Batch) -> Tensor | None:
        if self._trace is None or not host_attention.is_sparse(self._shape, batch, self._held[0]):
            return None
        with kv_connector_layer_hooks(self._layers):
            return self._replay(self._trace, tokens, slots, batch)

    def _record(self, kernels: Mapping[str, str]) -> None:
        shape, config = self._shape, self._config
        if (
            config.model_config.enforce_eager
            or config.parallel_config.tensor_parallel_size > 1
            or kernels["decode"] != host_attention.DECODE
            or shape.experts
            or shape.schemes
        ):
            return
        # A trace holds other tensors as constants, but these must be its inputs.
        self._held = [blocks for layer in self._runner.kv_caches for blocks in layer]
        self._held += [weight for weight in self._model.parameters() if weight.is_mkldnn]
        self._trace = run_on_all_ranks(self._make_trace)
        logger.info("Decode steps are replayed from a trace.")

    def _make_trace(self) -> Callable[..., Tensor]:
        example = self._arguments(*self._trial(_TRACED_ROWS))
        with _NoReads():
            self._traceable(*example)
        with warnings.catch_warnings(action="ignore"):  # of sizes, which the trials below vary
            trace = torch.jit.trace(lambda *x: self._traceable(*x), example, check_trace=False)
        for tokens, slots, batch in map(self._trial, _COMPARED_ROWS):
            self._erase(batch)
            found = self._replay(trace, tokens, slots, batch)
            self._erase(batch)
            step = AttentionMetadata(self._device, batch, slots)
            expected = self._forward(step, *self._arguments(tokens, slots, batch)[:2])
            require_agreement(found, expected, TOLERANCE[self._shape.dtype])
        return trace

    def _replay(self, trace: Callable[..., Tensor], *step: Any) -> Tensor:
        with torch.jit.optimized_execution(False):  # which would compile anew for each size
            return trace(*self._arguments(*step))

    def _arguments(self, tokens: np.ndarray, slots: np.ndarray, batch: Batch) -> tuple[Tensor, ...]:
        numbers = (torch.from_numpy(x).long() for x in (tokens, batch.context_lens - 1, slots))
        return *numbers, *host_attention.Scores.of(self._shape, batch, self._held[0]), *self._held

    def _traceable(self, tokens: Tensor, positions: Tensor, slots: Tensor, *rest: Tensor) -> Tensor:
        scores = host_attention.Scores(*rest[: -len(self._held)])
        step = _Step(slots, scores, self._device.kernels.write_cache)
        return self._forward(step, tokens, positions)
