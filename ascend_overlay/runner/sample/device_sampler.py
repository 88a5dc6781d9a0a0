"""Runs the stages of sampling on the card, from graphs if it has any."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.interface import Graph
from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.ops.row_max_abs import ROW_MAX_ABS
from ascend_overlay.devices.ops.top_k_top_p import TOP_K_TOP_P, TopKTopPKernel, native_top_k_top_p
from ascend_overlay.devices.sampling.settings import NUM_CANDIDATES, neutral_settings
from ascend_overlay.devices.sampling.stages import FIRST_LOGPROB, SamplerShape, Stage, Stages
from ascend_overlay.devices.shapes import RowShape
from ascend_overlay.runner.graphs.capture import padded_size

GRAPH_LOGPROBS = 20  # vLLM's default for --max-logprobs. A step that asks for more ranks eagerly.
GRAPH_BARS = 2048  # a step that has more applies them eagerly
ROWS_AT_ONCE = 128  # bounds the working memory, which is several copies of these rows' logits


class Biases(NamedTuple):
    """Holds a batch's `logit_bias`, on the card."""

    places: Tensor  # in the flat logits
    amounts: Tensor


class StepInputs(NamedTuple):
    """Says how to sample one step."""

    settings: np.ndarray  # a row for each row of logits
    stages: int = 0  # of Stage, which is slow to combine
    biases: Biases | None = None
    bars: np.ndarray | None = None  # as `Stages.apply_bars` takes them
    grammar_masks: np.ndarray | None = None
    num_top_logprobs: int = 0
    num_logprobs: int = 0  # in the report, beside the token's own. Named ones may be more.


class DeviceSampler:
    """Turns logits and a step's inputs into tokens and a report, all on the card."""

    def __init__(self, resolver: Resolver, shape: SamplerShape, hidden: RowShape) -> None:
        self.device, self.shape = resolver.device, shape
        self.row_max_abs = resolver.resolve(ROW_MAX_ABS, hidden)
        self.weigh = _top_k_top_p(resolver, shape.vocab_size)
        self.stages = Stages(shape, self.device.torch_device, self.weigh)
        self.neutral = neutral_settings(
            shape.max_rows, shape.spare_slot, shape.vocab_size, len(shape.triggers)
        )
        # Bars that never hold, as no token has that id. They fill up the input of the graph.
        self.no_bars = np.full((3, GRAPH_BARS), [[0], [0], [shape.vocab_size]], np.int32)
        self.no_bars[0] = np.arange(GRAPH_BARS) % shape.vocab_size
        self.bars = self.device.upload(self.no_bars, torch.int32)
        self.graphs: Mapping[tuple[Stage, int], Graph] = {}
        self.sizes: Sequence[int] = ()

    def sample(self, logits: Tensor, hidden_states: Tensor, inputs: StepInputs) -> Tensor:
        """Queue a step's sampling, and return its report. `hidden_states` carry overflow marks."""
        stages, rows = self.stages, len(logits)
        size = padded_size(rows, self.sizes) or rows
        settings = np.concatenate((inputs.settings, self.neutral[rows:size]))
        self.device.upload_into(stages.settings[:size], settings)
        if (masks := inputs.grammar_masks) is not None:
            first = self.shape.first_grammar_mask
            self.device.upload_into(stages.masks[first : first + len(masks)], masks)
        torch.maximum(self.row_max_abs(logits), hidden_states[:, :1], out=stages.max_abs[:rows])
        stages.logits[:rows].copy_(logits)
        if inputs.biases:
            stages.logits.view(-1).index_add_(0, *inputs.biases)

        for stage in _in_order(inputs.stages):
            if stage is Stage.BARS:
                self._bar(inputs.bars)
            else:
                self._run(stage, size)
        if not inputs.stages & Stage.LOGPROBS.value:
            return stages.report[:rows]
        stages.raw_logits[:rows].copy_(logits)
        if inputs.num_top_logprobs <= GRAPH_LOGPROBS:
            report = self._run(Stage.LOGPROBS, size)
        else:
            report = _report_logprobs(stages, rows, inputs.num_top_logprobs)
        return report[:rows, : FIRST_LOGPROB + 2 * (1 + inputs.num_logprobs)].contiguous()

    def _bar(self, bars: np.ndarray | None) -> None:
        assert bars is not None
        if self.graphs and bars.shape[1] <= GRAPH_BARS:
            padded = np.concatenate((bars, self.no_bars[:, bars.shape[1] :]), axis=1)
            self.device.upload_into(self.bars, padded)
            self.graphs[Stage.BARS, 0].replay()
        else:
            self.stages.apply_bars(self.device.upload(bars, torch.int32))

    def _run(self, stage: Stage, size: int) -> Tensor:
        if graph := self.graphs.get((stage, size)):
            graph.replay()
            return graph.result
        return run_stage(self.stages, stage, size, self.bars)


_METHODS: dict[Stage, Callable[[Stages, slice], None]] = {
    Stage.REPETITION: Stages.penalize_repetition,
    Stage.FREQUENCY: Stages.penalize_frequency,
    Stage.MASKS: Stages.apply_masks,
    Stage.DRAW_CANDIDATES: Stages.draw_from_candidates,
    Stage.DRAW: Stages.draw,
    Stage.FILTER_AND_DRAW: Stages.filter_and_draw,
    Stage.FINISH: Stages.finish,
}


def run_stage(stages: Stages, stage: Stage, size: int, bars: Tensor) -> Tensor:
    """Run a stage eagerly on the first `size` rows. Return the report, as far as it is written."""
    if stage is Stage.LOGPROBS:
        return _report_logprobs(stages, size, min(GRAPH_LOGPROBS, stages.shape.vocab_size))
    if stage is Stage.BARS:
        stages.apply_bars(bars)
    else:
        for rows in _pieces(size):
            _METHODS[stage](stages, rows)
    return stages.report


def _report_logprobs(stages: Stages, size: int, top: int) -> Tensor:
    pieces = [stages.report_logprobs(rows, top) for rows in _pieces(size)]
    return torch.cat(pieces) if len(pieces) > 1 else pieces[0]


def _pieces(size: int) -> list[slice]:
    return [slice(row, min(row + ROWS_AT_ONCE, size)) for row in range(0, size, ROWS_AT_ONCE)]


@cache
def _in_order(needed: int) -> list[Stage]:
    """Return the stages that choose the tokens, given those that the rows need."""
    stages = (Stage(needed) | Stage.FINISH) & ~Stage.LOGPROBS
    if Stage.FILTER_AND_DRAW in stages:
        stages &= ~Stage.DRAW
    return [stage for stage in Stage if stage in stages]


def _top_k_top_p(resolver: Resolver, vocab_size: int) -> TopKTopPKernel:
    """Return a kernel for the vocabulary and for the candidates. Each width has its own trial."""
    shapes = [RowShape(torch.float32, n) for n in (vocab_size, min(NUM_CANDIDATES, vocab_size))]
    if not resolver.device.uses(TOP_K_TOP_P, shapes[0]):
        return native_top_k_top_p
    kernels = {shape.width: resolver.resolve(TOP_K_TOP_P, shape) for shape in shapes}
    return lambda logits, k, p: kernels[logits.shape[1]](logits, k, p)
