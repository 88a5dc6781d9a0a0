"""A card's decode steps: from a graph where there is one, and else eagerly from one copy."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.native.fallback import NAME as PLAIN_TORCH
from ascend_overlay.devices.shapes import Scheme
from ascend_overlay.devices.verification.confirm import TOLERANCE
from ascend_overlay.logger import logger
from ascend_overlay.runner.attention.connector_hooks import kv_connector_layer_hooks
from ascend_overlay.runner.attention.paged_graph import (
    BLOCKS,
    POSITION,
    TOKEN,
    DecodeMetadata,
    as_columns,
)
from ascend_overlay.runner.graphs.capture import (
    Graphs,
    TrialError,
    capture_sizes,
    run_on_all_ranks,
    size_for,
)
from ascend_overlay.runner.graphs.runner import GraphRunner

# In plain torch these go by numbers on the host, which a graph would freeze.
_NEEDED_ON_THE_CARD = ("write_cache", "decode", "experts", Scheme.DYNAMIC_EXPERTS)


class NpuGraphRunner(GraphRunner):
    _sizes: Sequence[int] = ()
    _graphs: Mapping[Any, Any]
    _inputs: dict[int, Tensor]  # each graph's columns

    def _decode(self, tokens: np.ndarray, slots: np.ndarray, batch: Batch) -> Tensor:
        size = size_for(len(batch), self._sizes)
        columns = as_columns(tokens, slots, batch, size or len(batch))
        if size is None:
            uploaded = self._device.upload(columns, torch.int32)
            step = DecodeMetadata(self._device, batch, uploaded)
            get_forward_context().attn_metadata.update(dict.fromkeys(self._layers, step))
            return self._call_model(uploaded[TOKEN], uploaded[POSITION])
        self._feed(columns)
        with kv_connector_layer_hooks(self._layers):
            self._graphs[size].replay()
        return self._graphs[size].result[: len(batch)]

    def _record(self, kernels: Mapping[str, str]) -> None:
        device, alone = self._device, self._config.parallel_config.tensor_parallel_size == 1
        sizes = capture_sizes(self._config, device, None if alone else device.max_collective_graphs)
        if not sizes:
            return
        run_on_all_ranks(partial(_require_card_kernels, kernels))
        graphs, self._inputs = Graphs(device, TOLERANCE[self._shape.dtype]), {}
        for size in reversed(sizes):  # so that the smaller fit in the memory of the first
            self._capture(graphs, size)
        run_on_all_ranks(self._require_room)
        self._graphs, self._sizes = graphs, sizes
        logger.info("Decode steps are replayed from graphs, at batch sizes %s.", sizes)

    def _capture(self, graphs: Graphs, size: int) -> None:
        block_size = self._shape.block_size
        height = BLOCKS + -(-self._runner.max_model_len // block_size)
        inputs = self._inputs[size] = self._device.upload(np.zeros((height, size)), torch.int32)
        # Captured on padding alone, and compared on requests with some padding.
        ones = np.ones(size, np.int32)
        idle = Batch(ones, ones, np.zeros((size, 1), np.int32), block_size)
        self._feed(as_columns(ones, ones - 1, idle, size))
        tokens, slots, trial = self._trial(max(size - 1, 1))

        def forward() -> Tensor:
            step = DecodeMetadata(self._device, idle, inputs)
            return self._forward(step, inputs[TOKEN], inputs[POSITION])

        def vary() -> None:
            self._erase(trial)
            self._feed(as_columns(tokens, slots, trial, size))

        try:
            graphs.add(size, forward, vary)
        finally:
            self._erase(trial)

    def _require_room(self) -> None:
        """The graphs' memory is theirs alone, and was not known when the cache was sized."""
        if self._device.memory().free < self._runner.largest_step_bytes:
            raise TrialError("they leave no room for the largest step; make the cache smaller")

    def _feed(self, columns: np.ndarray) -> None:
        self._inputs[columns.shape[1]][: len(columns)].copy_(torch.from_numpy(columns))


def _require_card_kernels(kernels: Mapping[str, str]) -> None:
    if plain := [role for role in _NEEDED_ON_THE_CARD if kernels.get(role) == PLAIN_TORCH]:
        raise TrialError(f"plain torch serves {' and '.join(plain)}")
