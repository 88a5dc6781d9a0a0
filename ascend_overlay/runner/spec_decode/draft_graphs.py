"""Replays all of a step's draft passes from one graph, at each batch size that the target has."""

import gc
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from vllm.forward_context import set_forward_context

from ascend_overlay.devices.kernels import MAX_REQUESTS
from ascend_overlay.devices.op import TOLERANCE
from ascend_overlay.kv_cache.allocation import zero_blocks
from ascend_overlay.logger import logger
from ascend_overlay.math_utils import cdiv
from ascend_overlay.runner.attention.base import Columns, GraphSupport, kv_connector_layer_hooks
from ascend_overlay.runner.distributed.consensus import (
    TrialError,
    run_on_all_ranks,
    workers_in_step,
)
from ascend_overlay.runner.distributed.data_parallel import agree, evenly
from ascend_overlay.runner.graphs.capture import Graphs, padded_size, require_agreement
from ascend_overlay.runner.graphs.layout import INPUT_ID, IS_PADDING, MatrixLayout
from ascend_overlay.runner.graphs.npu_graph import NpuGraphRunner
from ascend_overlay.runner.spec_decode.draft_attention import Blocks
from ascend_overlay.runner.spec_decode.passes import Pass, Plan

if TYPE_CHECKING:
    from ascend_overlay.runner.spec_decode.autoregressive import AutoregressiveDrafter

_SOURCES, _LAST_TOKENS = range(2)
_TRIAL_REQUESTS = 3


class _Inputs(NamedTuple):
    """Holds what one graph reads, beside the target's states."""

    passes: list[Columns]
    rows: Tensor  # a plan's sources, and its last tokens


class DraftGraphs:
    """Serves the steps in which no request has more tokens than a decode.

    The first pass has a column for each token that may be accepted. Those that were come first,
    and the others are padding.
    """

    @classmethod
    @torch.inference_mode()
    def capture(cls, drafter: "AutoregressiveDrafter", states_width: int) -> Self | None:
        """Return graphs that have passed their trial, or None if drafting is to run eagerly."""
        runner, target = drafter.runner, drafter.runner.graph_runner
        if drafter.config.enforce_eager or not isinstance(target, NpuGraphRunner):
            return None
        sizes = [size for size in target.sizes if size * drafter.max_decode_len <= MAX_REQUESTS]
        if not sizes:
            return None
        if workers_in_step().world_size > 1 and runner.compute_device.max_collective_graphs:
            logger.info("Drafts are made eagerly, as the target has the card's few graphs.")
            return None
        try:
            made = cls._capture_all(drafter, sizes, states_width, target.require_room)
        except TrialError as error:
            logger.warning("Drafts are made eagerly, and not from graphs: %s.", str(error))
        else:
            logger.info("Drafts are replayed from graphs, at batch sizes %s.", sizes)
            return made
        gc.collect()  # so that the graphs give their memory back
        return None

    def __init__(
        self,
        drafter: "AutoregressiveDrafter",
        graphs: Graphs[int],
        sizes: Sequence[int],
        states_width: int,
    ) -> None:
        runner = drafter.runner
        self.sizes = sizes
        self._drafter = drafter
        self._device = runner.compute_device
        offers = drafter.attention.graph_supports()
        if unsupported := [offer for offer in offers if isinstance(offer, str)]:
            raise TrialError(f"no graph takes {unsupported[0]}")
        self._supports = [offer for offer in offers if isinstance(offer, GraphSupport)]
        self._layout = MatrixLayout(self._supports, runner.model_config)
        self._inputs: dict[int, _Inputs] = {}
        self._graphs = graphs
        zeros = partial(torch.zeros, device=self._device.torch_device)
        self._drafts = zeros(sizes[-1], drafter.num_drafts, dtype=torch.int32)
        self._states = None
        if states_width:
            rows = sizes[-1] * drafter.max_decode_len
            self._states = zeros(rows, states_width, dtype=runner.dtype)

    def replay(self, plan: Plan, states: Tensor | None) -> Tensor | None:
        """Return the drafts, which last until the next replay, or None if no graph takes these."""
        num_reqs = len(plan.last_tokens)
        # The first pass has the longest queries, and the last the longest contexts.
        takes = all(
            support.num_decodes(metadata) is not None
            for each in (plan.passes[0], plan.passes[-1])
            for support, metadata in zip(self._supports, each.metadata, strict=True)
        )
        most_reqs = agree(len(plan.sources), num_reqs if takes else None).most_reqs  # of any engine
        if most_reqs is None or (size := padded_size(most_reqs, self.sizes)) is None:
            return None
        if self._states is not None and states is not None:
            self._states[: len(states)].copy_(states)
        self._set_inputs(size, plan)
        with kv_connector_layer_hooks(self._drafter.attention.layer_names):
            self._graphs[size].replay()
        return self._drafts[:num_reqs]

    def _set_inputs(self, size: int, plan: Plan) -> None:
        inputs = self._inputs[size]
        for columns, step in zip(inputs.passes, plan.passes, strict=True):
            matrix = self._layout.pack(step, columns.host.shape[1])
            columns.host[: len(matrix)] = matrix
            self._device.upload_into(columns.device[: len(matrix)], matrix)
        rows = np.zeros(inputs.rows.shape, np.int32)
        rows[_SOURCES, : len(plan.sources)] = plan.sources
        rows[_LAST_TOKENS, : len(plan.last_tokens)] = plan.last_tokens
        self._device.upload_into(inputs.rows, rows)

    def _forward(self, size: int) -> Tensor:
        """Write the drafts, and return the states that gave the last of them."""
        inputs = self._inputs[size]
        states = self._states
        if states is not None:
            states = states.index_select(0, inputs.rows[_SOURCES])
        passes = [self._pass(columns) for columns in inputs.passes]
        drafts, final = self._drafter.draft.run(passes, states, inputs.rows[_LAST_TOKENS, :size])
        self._drafts[:size].copy_(drafts)
        return final

    def _pass(self, columns: Columns) -> Pass:
        matrix, drafter = columns.device, self._drafter
        context = set_forward_context(
            drafter.attention.by_layer(self._layout.metadata(columns)),
            drafter.runner.vllm_config,
            num_tokens=matrix.shape[1],
            num_tokens_across_dp=evenly(matrix.shape[1]),
            slot_mapping={},
            is_padding=matrix[IS_PADDING] > 0,
        )
        positions = self._layout.positions(matrix)  # which repeat, if the target has M-RoPE
        return Pass(matrix[INPUT_ID], positions[0] if positions.dim() > 1 else positions, context)

    # Start-up.

    @classmethod
    def _capture_all(
        cls,
        drafter: "AutoregressiveDrafter",
        sizes: Sequence[int],
        states_width: int,
        require_room: Callable[[], None],
    ) -> Self:
        runner = drafter.runner
        graphs: Graphs[int] = Graphs(runner.compute_device, TOLERANCE[runner.dtype])
        made = run_on_all_ranks(lambda: cls(drafter, graphs, sizes, states_width))
        for size in reversed(sizes):  # so that the smaller fit in the memory of the first
            made._capture_one(size)
        run_on_all_ranks(require_room)
        return made

    def _capture_one(self, size: int) -> None:
        """Capture padding alone, and compare its replay on an example with the eager passes."""
        drafter = self._drafter
        example, block_ids = self._example(size)
        forward = partial(self._forward, size)

        def on_example(run: Callable[[], Tensor]) -> Tensor:
            run_on_all_ranks(lambda: self._set_inputs(size, example))
            found = run_on_all_ranks(lambda: run().cpu())[: len(example.last_tokens)]
            zero_blocks(drafter.runner.kv_caches, block_ids)
            return found

        def replay() -> Tensor:
            graph.replay()
            return graph.result

        run_on_all_ranks(lambda: self._allocate(size))
        # This comes first, as operators set themselves up in a call that no graph can hold.
        expected = on_example(forward)
        self._set_inputs(size, drafter.padding_plan())
        graph = self._graphs[size] = self._graphs.capture(forward)
        found = on_example(replay)
        tolerance = TOLERANCE[drafter.runner.dtype]
        run_on_all_ranks(lambda: require_agreement(found, expected, tolerance))

    def _allocate(self, size: int) -> None:
        def zeros(*shape: int) -> Columns:
            matrix = np.zeros(shape, np.int32)
            return Columns(matrix, self._device.upload(matrix, torch.int32))

        widths = [
            size * n for n in (self._drafter.max_decode_len, *self._drafter.later_pass_lens())
        ]
        passes = [zeros(self._layout.max_rows, width) for width in widths]
        self._inputs[size] = _Inputs(passes, zeros(2, widths[0]).device)
        if self._states is not None:
            generator = torch.Generator().manual_seed(0)
            values = torch.randn(widths[0], self._states.shape[1], generator=generator)
            self._states[: widths[0]].copy_(values.to(self._states.dtype))

    def _example(self, size: int) -> tuple[Plan, list[int]]:
        """Return a plan in which a few requests each begin a text, and the blocks that it writes.

        Its later passes get fixed tokens, as rounding may choose another among equal logits.
        """
        drafter, groups = self._drafter, self._drafter.attention.groups
        length = drafter.max_decode_len + sum(drafter.later_pass_lens())
        width = max(cdiv(length, group.kv_cache_spec.block_size) for group in groups)
        room = (drafter.runner.kv_cache_config.num_blocks - 1) // (width * len(groups))
        if not (num_reqs := min(size, _TRIAL_REQUESTS, room)):
            raise TrialError("the cache has too few blocks for their trial")
        ids = 1 + np.arange(len(groups) * num_reqs * width, dtype=np.int32)
        capacity = np.full(num_reqs, min(length, drafter.runner.max_model_len))
        blocks = Blocks(list(ids.reshape(len(groups), num_reqs, width)), capacity)
        lens = (drafter.max_decode_len - np.arange(num_reqs)).clip(1, capacity)
        plan = drafter.plan(blocks, np.arange(lens.sum()), lens, lens)
        first, *others = plan.passes
        others = [each._replace(input_ids=np.arange(len(each.input_ids))) for each in others]
        return plan._replace(passes=[first, *others]), [0, *ids.tolist()]
