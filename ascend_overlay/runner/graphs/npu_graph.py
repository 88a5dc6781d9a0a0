"""Runs a card's decode steps: from a graph where there is one, and else eagerly from one copy.

A step's numbers cross to the card as one int32 matrix with a column for each token. Its rows are
the token's id, whether it is padding, its position, and then those of the attention groups.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import BatchDescriptor, get_forward_context
from vllm.sequence import IntermediateTensors

from ascend_overlay.devices.interface import Graph
from ascend_overlay.kv_cache.allocation import zero_blocks
from ascend_overlay.logger import logger
from ascend_overlay.runner.attention.base import Columns, interleave, kv_connector_layer_hooks
from ascend_overlay.runner.distributed.consensus import TrialError, run_on_all_ranks
from ascend_overlay.runner.graphs import capture
from ascend_overlay.runner.graphs.capture import Graphs, capture_sizes, padded_size
from ascend_overlay.runner.graphs.example import Example, padding_step
from ascend_overlay.runner.graphs.runner import DecodeStep, GraphRunner, ModelOutput

if TYPE_CHECKING:
    from ascend_overlay.runner.model_runner import OverlayModelRunner

_INPUT_ID, _IS_PADDING, _POSITION = range(3)


class NpuGraphRunner(GraphRunner):
    def __init__(self, runner: "OverlayModelRunner") -> None:
        super().__init__(runner)
        self.sizes: Sequence[int] = ()  # the numbers of requests that have a graph
        self.graphs: Mapping[BatchDescriptor, Graph] = {}
        self._inputs: dict[BatchDescriptor, Columns] = {}  # what each graph reads
        self._output_names: list[str] = []  # of what a pipeline stage hands on
        model = runner.model_config
        self._first_group_row = _POSITION + (model.mrope_num_dims if model.uses_mrope else 1)

    def _run(self, descriptor: BatchDescriptor, step: DecodeStep) -> ModelOutput:
        size = padded_size(descriptor.num_reqs, self.sizes) or descriptor.num_reqs
        padded = replace(descriptor, num_reqs=size, num_tokens=size * self._query_len)
        if graph := self.graphs.get(padded):
            self._set_inputs(self._inputs[padded], step)
            with kv_connector_layer_hooks(self._layer_names):
                graph.replay()
            result = graph.result[..., : descriptor.num_tokens, :]
            if self._runner.is_last_pp_rank:
                return result
            return IntermediateTensors(dict(zip(self._output_names, result, strict=True)))
        matrix = self._pack(step, descriptor.num_tokens)
        inputs = Columns(matrix, self._device.upload(matrix, torch.int32))
        get_forward_context().attn_metadata.update(self._by_layer(self._metadata(inputs)))
        return self._call_model(inputs.device)

    def _pack(self, step: DecodeStep, num_tokens: int) -> np.ndarray:
        count = len(step.input_ids)
        ours = np.zeros((self._first_group_row, num_tokens), np.int32)
        ours[_INPUT_ID, :count] = step.input_ids
        ours[_IS_PADDING, count:] = 1
        ours[_POSITION:, :count] = step.positions
        pairs = zip(self._supports, step.metadata, strict=True)
        groups = [support.prepare_for_replay(each, num_tokens) for support, each in pairs]
        return np.concatenate((ours, interleave(groups)))

    def _set_inputs(self, inputs: Columns, step: DecodeStep) -> None:
        matrix = self._pack(step, inputs.host.shape[1])
        inputs.host[: len(matrix)] = matrix
        self._device.upload_into(inputs.device[: len(matrix)], matrix)

    def _metadata(self, inputs: Columns) -> list[object]:
        parts = inputs.rows(slice(self._first_group_row, None)).deinterleave(len(self._supports))
        longest = self._runner.max_model_len
        return [
            support.build_from_columns(part.rows(slice(support.max_rows(longest))))
            for support, part in zip(self._supports, parts, strict=True)
        ]

    def _call_model(self, matrix: Tensor) -> ModelOutput:
        inputs: dict[str, object] = dict.fromkeys(
            ["input_ids", "inputs_embeds", "intermediate_tensors"]
        )
        if self._source == "input_ids":
            inputs["input_ids"] = matrix[_INPUT_ID]
        elif self._source == "inputs_embeds":
            inputs |= self._given_states(matrix.shape[1])
        else:
            inputs[self._source] = IntermediateTensors(self._given_states(matrix.shape[1]))
        is_mrope = self._runner.model_config.uses_mrope
        positions = matrix[_POSITION : self._first_group_row] if is_mrope else matrix[_POSITION]
        return self._runner.model.run(positions=positions, **inputs)

    def _given_states(self, num_tokens: int) -> dict[str, Tensor]:
        """Return the buffers in which vLLM puts embeddings, or the previous stage's output."""
        runner = self._runner
        if self._source == "inputs_embeds":
            return {self._source: runner.model_state.dummy_inputs_embeds(num_tokens)}
        if self._source == "intermediate_tensors":
            return runner.intermediate_tensors[:num_tokens].tensors
        return {}

    # Start-up.

    def _capture(self) -> None:
        has_collectives = self._config.parallel_config.tensor_parallel_size > 1
        most = self._device.max_collective_graphs if has_collectives else None
        sizes = capture_sizes(self._config, self._device, most)
        if not sizes:
            return
        run_on_all_ranks(self._require_support)
        graphs: Graphs[BatchDescriptor] = Graphs(self._device, self._tolerance)
        zero_blocks(self._runner.kv_caches, [0])  # a state is otherwise first written by a request
        for size in reversed(sizes):  # so that the smaller fit in the memory of the first
            with closing(Example(self._runner, max(size - 1, 1))) as example:
                self._capture_one(graphs, self._descriptor(size), example)
        run_on_all_ranks(self._require_room)
        self.graphs = graphs
        self.sizes = sizes
        logger.info("Decode steps are replayed from graphs, at batch sizes %s.", sizes)

    def _capture_one(
        self, graphs: Graphs[BatchDescriptor], descriptor: BatchDescriptor, example: Example
    ) -> None:
        """Capture a step of padding alone, and compare its replay on an example."""
        runner, num_tokens = self._runner, descriptor.num_tokens
        most = max(support.max_rows(runner.max_model_len) for support in self._supports)
        zeros = np.zeros((self._first_group_row + len(self._supports) * most, num_tokens), np.int32)
        inputs = self._inputs[descriptor] = Columns(zeros, self._device.upload(zeros, torch.int32))

        def forward() -> Tensor:
            is_padding = inputs.device[_IS_PADDING] > 0
            with self._outside_a_step(self._metadata(inputs), num_tokens, is_padding):
                output = self._call_model(inputs.device)
            if isinstance(output, Tensor):
                return output
            self._output_names = list(output.tensors)
            return torch.stack(list(output.tensors.values()))

        def on_example(run: Callable[[], Tensor]) -> Tensor:
            example.fill_blocks()
            for states in self._given_states(num_tokens).values():
                example.fill(states)
            self._set_inputs(inputs, example.step)
            return run()[..., : len(example.step.input_ids), :].cpu()

        def replay() -> Tensor:
            graph.replay()
            return graph.result

        # This comes first, as operators set themselves up in a call that no graph can hold.
        expected = run_on_all_ranks(lambda: on_example(forward))
        self._set_inputs(inputs, padding_step(runner))
        graph = graphs.capture(forward)
        found = run_on_all_ranks(lambda: on_example(replay))
        run_on_all_ranks(lambda: capture.require_agreement(found, expected, self._tolerance))
        graphs[descriptor] = graph

    def _require_support(self) -> None:
        if self._unsupported:
            raise TrialError(f"no graph takes {' or '.join(self._unsupported)}")
        if roles := self._runner.resolver.roles_that_bar_graphs():
            raise TrialError(f"plain torch serves {' and '.join(roles)}")

    def _require_room(self) -> None:
        """Check the graphs' memory, which is theirs alone and was unknown when sizing the cache."""
        if self._device.memory().free < self._runner.largest_step_bytes:
            raise TrialError("they leave no room for the largest step; make the cache smaller")
