"""Runs a card's decode steps: from a graph where there is one, and else eagerly from one copy."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from itertools import product

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import BatchDescriptor, get_forward_context
from vllm.sequence import IntermediateTensors

from ascend_overlay.devices.interface import Graph
from ascend_overlay.devices.kernels import MAX_UNSPLIT_LEN, SPLIT_KV_LEN
from ascend_overlay.kv_cache.allocation import zero_blocks
from ascend_overlay.logger import logger
from ascend_overlay.runner.attention.base import Columns, kv_connector_layer_hooks
from ascend_overlay.runner.distributed.consensus import (
    TrialError,
    run_on_all_ranks,
    workers_in_step,
)
from ascend_overlay.runner.graphs import capture
from ascend_overlay.runner.graphs.capture import Graphs, capture_sizes, padded_size
from ascend_overlay.runner.graphs.example import Example, padding_step
from ascend_overlay.runner.graphs.layout import INPUT_ID, IS_PADDING, MatrixLayout
from ascend_overlay.runner.graphs.runner import DecodeStep, GraphRunner, ModelOutput
from ascend_overlay.runner.memory import gib
from ascend_overlay.runner.overflow import is_marked

_NO_ROOM = "they leave no room for the largest step"
# The share of the card that graphs must leave beside the largest step: for fragmentation, and
# for the workspaces of a replay, which follow its contexts.
_MARGIN = 0.02


class NpuGraphRunner(GraphRunner):
    sizes: Sequence[int] = ()  # the numbers of requests that have a graph
    graphs: Mapping[BatchDescriptor, Graph] = {}
    _inputs: dict[BatchDescriptor, Columns]  # what each graph reads
    _output_names: list[str]  # of what a pipeline stage hands on

    @cached_property
    def _layout(self) -> MatrixLayout:
        return MatrixLayout(self._supports, self._runner.model_config, bool(self._runner.adapters))

    @cached_property
    def _lora_cases(self) -> tuple[bool, ...]:
        """List each `has_lora` that gets graphs. Those with adapters can serve plain steps too."""
        if not self._runner.adapters:
            return (False,)
        # Graphs with collectives are scarce, and all engines in step must replay the same one.
        is_alone = workers_in_step().world_size == 1
        is_wanted = self._config.compilation_config.cudagraph_specialize_lora
        return (True, False) if is_alone and is_wanted else (True,)

    @cached_property
    def _padding_step(self) -> DecodeStep:
        return padding_step(self._runner)

    def max_requests(self) -> int:
        return max(self.sizes, default=0)

    def _run(
        self, descriptor: BatchDescriptor, step: DecodeStep, most_reqs: int | None
    ) -> ModelOutput:
        if most_reqs and (replayed := self._replay(descriptor, step, most_reqs)) is not None:
            return replayed
        inputs = self._upload(self._layout.pack(step, len(step.input_ids)))
        get_forward_context().attn_metadata.update(self._by_layer(self._layout.metadata(inputs)))
        return self._call_model(inputs.device, descriptor.num_active_loras > 0)

    def _run_idle(self, most_reqs: int) -> ModelOutput | None:
        return self._replay(self._descriptor(1), self._padding_step, most_reqs)

    def _replay(
        self, descriptor: BatchDescriptor, step: DecodeStep, most_reqs: int
    ) -> ModelOutput | None:
        """Replay the graph that holds `most_reqs`, if there is one and its padding is worth it."""
        size = padded_size(most_reqs, self.sizes) or most_reqs
        padded = self._descriptor(size, descriptor.num_active_loras > 0 or self._lora_cases[-1])
        graph = self.graphs.get(padded)
        if not (graph and all(x.is_worth_padding(most_reqs, size) for x in self._supports)):
            return None
        self._set_inputs(self._inputs[padded], step)
        with kv_connector_layer_hooks(self._layer_names):
            graph.replay()
        self.replayed_tokens = padded.num_tokens
        num_tokens = len(step.input_ids)  # the descriptor's, unless some drafts are missing
        if self._runner.is_last_pp_rank:
            return graph.result[:num_tokens]
        tensors = graph.result[:, :num_tokens]
        return IntermediateTensors(dict(zip(self._output_names, tensors, strict=True)))

    def _upload(self, matrix: np.ndarray) -> Columns:
        return Columns(matrix, self._device.upload(matrix, torch.int32))

    def _set_inputs(self, inputs: Columns, step: DecodeStep) -> None:
        matrix = self._layout.pack(step, inputs.host.shape[1])
        inputs.host[: len(matrix)] = matrix
        self._device.upload_into(inputs.device[: len(matrix)], matrix)

    def _call_model(self, matrix: Tensor, has_lora: bool) -> ModelOutput:
        states = self._given_states(matrix.shape[1])
        return self._runner.model.run(
            input_ids=None if states else matrix[INPUT_ID],
            positions=self._layout.positions(matrix),
            inputs_embeds=states.get("inputs_embeds"),
            lora_slots=self._layout.lora_slots(matrix) if has_lora else None,
            intermediate_tensors=(
                None if self._runner.is_first_pp_rank else IntermediateTensors(states)
            ),
        )

    def _given_states(self, num_tokens: int) -> dict[str, Tensor]:
        """Return the buffers in which vLLM puts embeddings, or the previous stage's output."""
        if self._source == "inputs_embeds":
            return {self._source: self._runner.model_state.dummy_inputs_embeds(num_tokens)}
        if self._source == "intermediate_tensors":
            return self._runner.intermediate_tensors[:num_tokens].tensors
        return {}

    # Start-up.

    def _capture(self) -> None:
        has_collectives = workers_in_step().world_size > 1
        most = self._device.max_collective_graphs if has_collectives else None
        limit = min(filter(None, (each.max_requests for each in self._supports)), default=None)
        wanted = sizes = capture_sizes(self._config, self._device, most, limit)
        if not sizes:
            return
        run_on_all_ranks(self._require_support)
        zero_blocks(self._runner.kv_caches, [0])  # a state is otherwise first written by a request
        first_lack = ""  # which says what all the wanted sizes need
        while lack := self._capture_all(sizes):
            first_lack = first_lack or lack
            self._inputs = {}
            gc.collect()
            if sizes == [1]:
                raise TrialError(first_lack)
            sizes = capture_sizes(self._config, self._device, most, limit=sizes[-1] // 2)
        self.sizes = sizes
        logger.info("Decode steps are replayed from graphs, at batch sizes %s.", sizes)
        if sizes != wanted:
            logger.warning("Batches above %d have no graphs, as %s.", sizes[-1], first_lack)

    def _capture_all(self, sizes: Sequence[int]) -> str | None:
        """Capture every size. If the memory does not suffice, return what is lacking."""
        graphs: Graphs[BatchDescriptor] = Graphs(self._device, self._tolerance)
        self._inputs = {}
        try:
            # The largest first, so that the others fit in its memory.
            for size, has_lora in product(reversed(sizes), self._lora_cases):
                descriptor = self._descriptor(size, has_lora)
                with closing(Example(self._runner, max(size - 1, 1))) as example:
                    self._capture_one(graphs, descriptor, example, thorough=size == sizes[0])
                if size == sizes[0]:
                    self._compare_long_context(graphs[descriptor], descriptor)
                if size in (sizes[0], sizes[-1]):
                    run_on_all_ranks(self.require_room)
        except TrialError as error:
            if str(error).startswith(_NO_ROOM):
                return str(error)
            if str(error).startswith(torch.OutOfMemoryError.__name__):
                # With none to spare, the least that is lacking is the room that graphs must leave.
                advice = self._advise_smaller_cache(self._room_to_leave())
                return f"the card ran out of memory while capturing them; {advice}"
            raise
        self.graphs = graphs
        return None

    def _capture_one(
        self,
        graphs: Graphs[BatchDescriptor],
        descriptor: BatchDescriptor,
        example: Example,
        thorough: bool,
    ) -> None:
        """Capture a step of padding alone, and compare its replay on an example.

        The `thorough` checks are of what all sizes have in common, so the smallest has them alone.
        """
        zeros = np.zeros((self._layout.max_rows, descriptor.num_tokens), np.int32)
        inputs = self._inputs[descriptor] = run_on_all_ranks(lambda: self._upload(zeros))
        forward = partial(self._forward, inputs, descriptor.num_active_loras > 0)
        on_example = partial(self._on_example, example, inputs)
        # This comes first, as operators set themselves up in a call that no graph can hold.
        expected = on_example(forward)
        self._set_inputs(inputs, padding_step(self._runner))
        captured_numbers = inputs.host.copy()
        graph = graphs[descriptor] = graphs.capture(forward)

        def replay(is_stale: bool = False) -> Tensor:
            if is_stale:
                inputs.host[:] = captured_numbers
            graph.replay()
            return graph.result

        found = on_example(replay)
        run_on_all_ranks(lambda: capture.require_agreement(found, expected, self._tolerance))
        if thorough and graph.num_updates:
            stale = on_example(partial(replay, is_stale=True))
            run_on_all_ranks(lambda: _require_updates(found, expected, stale))
        if thorough and self._runner.model.overflow_detector:
            overflowed = on_example(replay, huge=True), on_example(forward, huge=True)
            run_on_all_ranks(lambda: _require_marks(*overflowed))

    def _compare_long_context(self, graph: Graph, descriptor: BatchDescriptor) -> None:
        """Compare a replay whose attention splits the context, which the captured one did not."""
        inputs = self._inputs[descriptor]
        forward = partial(self._forward, inputs, descriptor.num_active_loras > 0)

        def replay() -> Tensor:
            graph.replay()
            return graph.result

        with closing(Example(self._runner, 1, min_context=SPLIT_KV_LEN)) as example:
            if example.context_len > MAX_UNSPLIT_LEN:
                expected = self._on_example(example, inputs, forward)
                found = self._on_example(example, inputs, replay)
                run_on_all_ranks(
                    lambda: capture.require_agreement(found, expected, self._tolerance)
                )

    def _forward(self, inputs: Columns, has_lora: bool) -> Tensor:
        is_padding = inputs.device[IS_PADDING] > 0
        with self._outside_a_step(self._layout.metadata(inputs), len(is_padding), is_padding):
            output = self._call_model(inputs.device, has_lora)
        if isinstance(output, Tensor):
            return output
        self._output_names = list(output.tensors)
        return torch.stack(list(output.tensors.values()))

    def _on_example(
        self, example: Example, inputs: Columns, run: Callable[[], Tensor], huge: bool = False
    ) -> Tensor:
        """Return the rows that `run` gives for the example's tokens, on the host."""

        def set_inputs() -> None:
            example.fill_blocks(huge)
            for states in self._given_states(inputs.host.shape[1]).values():
                example.fill(states)
            self._set_inputs(inputs, example.step)

        run_on_all_ranks(set_inputs)
        rows = run_on_all_ranks(lambda: run().cpu())[..., : len(example.step.input_ids), :]
        return rows.flatten(0, -2)

    def _require_support(self) -> None:
        if self._unsupported:
            raise TrialError(f"no graph takes {' or '.join(self._unsupported)}")
        if roles := self._runner.resolver.roles_that_bar_graphs():
            raise TrialError(f"plain torch serves {' and '.join(roles)}")

    def require_room(self) -> None:
        """Check the graphs' memory, which is theirs alone and was unknown when sizing the cache."""
        free, needed = self._device.memory().free, self._room_to_leave()
        if free < needed:
            sizes = f"which needs {gib(needed)} where {gib(free)} is free"
            raise TrialError(f"{_NO_ROOM}, {sizes}; {self._advise_smaller_cache(needed - free)}")

    def _room_to_leave(self) -> int:
        return self._runner.largest_step_bytes + int(_MARGIN * self._device.memory().total)

    def _advise_smaller_cache(self, lacking: int) -> str:
        # Each of the plan's tensors has the size of the whole cache.
        cache = max((x.size for x in self._runner.kv_cache_config.kv_cache_tensors), default=0)
        if lacking >= cache:
            return "lower --max-num-batched-tokens or --max-num-seqs"
        return f"make the cache smaller, with --kv-cache-memory-bytes below {cache - lacking}"


def _require_updates(found: Tensor, expected: Tensor, stale: Tensor) -> None:
    """Require a replay to be nearer to the eager step than one with the capture's lengths is.

    The tolerance alone could hide wrong lengths, in a model whose attention adds little.
    """
    found, expected, stale = (x.float().nan_to_num() for x in (found, expected, stale))
    allowed = float((stale - expected).abs().max()) / 2
    if not torch.allclose(found, expected, rtol=0, atol=allowed):
        raise TrialError("an update of attention's lengths has no effect")


def _require_marks(found: Tensor, expected: Tensor) -> None:
    if not torch.equal(is_marked(found), is_marked(expected)):
        raise TrialError("a replay does not mark an overflow as the eager step does")
