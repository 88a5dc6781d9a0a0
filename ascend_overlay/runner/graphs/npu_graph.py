"""Runs a card's decode steps: from a graph where there is one, and else eagerly from one copy.

A step's numbers cross to the card as one int32 matrix with a column for each token. Its rows are
the token's id, its position, and then whatever the attention backend needs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import BatchDescriptor, get_forward_context

from ascend_overlay.devices.interface import Graph
from ascend_overlay.logger import logger
from ascend_overlay.runner.attention.base import kv_connector_layer_hooks
from ascend_overlay.runner.distributed.consensus import TrialError, run_on_all_ranks
from ascend_overlay.runner.graphs.capture import Graphs, capture_sizes, padded_size
from ascend_overlay.runner.graphs.runner import GraphRunner

_INPUT_ID, _POSITION, _FIRST_BACKEND_ROW = range(3)


class NpuGraphRunner(GraphRunner):
    sizes: Sequence[int] = ()  # the numbers of requests that have a graph
    graphs: Mapping[BatchDescriptor, Graph] = {}
    _inputs: dict[BatchDescriptor, Tensor]  # the matrix that each graph reads

    def _run(
        self,
        descriptor: BatchDescriptor,
        input_ids: np.ndarray,
        positions: np.ndarray,
        metadata: object,
    ) -> Tensor:
        size = padded_size(descriptor.num_reqs, self.sizes) or descriptor.num_reqs
        padded = replace(descriptor, num_reqs=size, num_tokens=size * self._query_len)
        if graph := self.graphs.get(padded):
            self._set_inputs(padded, input_ids, positions, metadata)
            with kv_connector_layer_hooks(self._layer_names):
                graph.replay()
            return graph.result[: descriptor.num_tokens]
        columns = self._columns(descriptor, input_ids, positions, metadata)
        inputs = self._device.upload(columns, torch.int32)
        on_device = self._support.build_from_device(metadata, inputs[_FIRST_BACKEND_ROW:])
        get_forward_context().attn_metadata.update(dict.fromkeys(self._layer_names, on_device))
        return self._call_model(inputs[_INPUT_ID], inputs[_POSITION])

    def _capture(self) -> None:
        has_collectives = self._config.parallel_config.tensor_parallel_size > 1
        most = self._device.max_collective_graphs if has_collectives else None
        sizes = capture_sizes(self._config, self._device, most)
        if not sizes:
            return
        run_on_all_ranks(self._require_card_kernels)
        graphs: Graphs[BatchDescriptor] = Graphs(self._device, self._tolerance)
        self._inputs = {}
        for size in reversed(sizes):  # so that the smaller fit in the memory of the first
            self._capture_one(graphs, self._descriptor(size))
        run_on_all_ranks(self._require_room)
        self.graphs = graphs
        self.sizes = sizes
        logger.info("Decode steps are replayed from graphs, at batch sizes %s.", sizes)

    def _capture_one(self, graphs: Graphs[BatchDescriptor], descriptor: BatchDescriptor) -> None:
        """Capture a step of padding alone, and compare it on an example with some padding."""
        num_rows = _FIRST_BACKEND_ROW + self._support.max_rows(self._runner.max_model_len)
        inputs = self._device.upload(np.zeros((num_rows, descriptor.num_tokens)), torch.int32)
        self._inputs[descriptor] = inputs
        padding = self._support.build_for_capture(descriptor)
        no_tokens = np.zeros(0, np.int32)
        self._set_inputs(descriptor, no_tokens, no_tokens, padding)
        input_ids, example = self._example(max(descriptor.num_tokens - 1, 1))

        def forward() -> Tensor:
            metadata = self._support.build_from_device(padding, inputs[_FIRST_BACKEND_ROW:])
            return self._call_outside_a_step(metadata, inputs[_INPUT_ID], inputs[_POSITION])

        def set_example() -> None:
            self._zero_blocks(example)
            self._set_inputs(descriptor, input_ids, example.positions, example.metadata)

        try:
            graphs.add(descriptor, forward, set_example)
        finally:
            self._zero_blocks(example)

    def _columns(
        self,
        descriptor: BatchDescriptor,
        input_ids: np.ndarray,
        positions: np.ndarray,
        metadata: object,
    ) -> np.ndarray:
        ours = np.zeros((_FIRST_BACKEND_ROW, descriptor.num_tokens), np.int32)
        ours[_INPUT_ID, : len(input_ids)] = input_ids
        ours[_POSITION, : len(positions)] = positions
        backends = self._support.prepare_for_replay(metadata, descriptor.num_tokens)
        return np.concatenate((ours, backends))

    def _set_inputs(
        self,
        descriptor: BatchDescriptor,
        input_ids: np.ndarray,
        positions: np.ndarray,
        metadata: object,
    ) -> None:
        columns = self._columns(descriptor, input_ids, positions, metadata)
        self._inputs[descriptor][: len(columns)].copy_(torch.from_numpy(columns))

    def _require_card_kernels(self) -> None:
        if roles := self._runner.resolver.roles_that_bar_graphs():
            raise TrialError(f"plain torch serves {' and '.join(roles)}")

    def _require_room(self) -> None:
        """Check the graphs' memory, which is theirs alone and was unknown when sizing the cache."""
        if self._device.memory().free < self._runner.largest_step_bytes:
            raise TrialError("they leave no room for the largest step; make the cache smaller")
