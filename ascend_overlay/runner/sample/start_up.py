"""Confirms the card's sampler against the host, captures its graphs, and measures its memory."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.op import TOLERANCE
from ascend_overlay.devices.ops.row_max_abs import native_row_max_abs
from ascend_overlay.devices.ops.top_k_top_p import native_top_k_top_p
from ascend_overlay.devices.sampling import draw
from ascend_overlay.devices.sampling import settings as column
from ascend_overlay.devices.sampling.stages import (
    ALWAYS,
    BARRED,
    FIRST_LOGPROB,
    IN_PROMPT,
    TOKEN,
    SamplerShape,
    Stage,
    Stages,
)
from ascend_overlay.logger import logger
from ascend_overlay.runner.distributed.consensus import TrialError, run_on_all_ranks
from ascend_overlay.runner.graphs.capture import Graphs, require_agreement
from ascend_overlay.runner.sample.device_sampler import (
    ROWS_AT_ONCE,
    DeviceSampler,
    StepInputs,
    run_stage,
)

_GRAPH_SIZES = (1, 8, 32, 128)  # requests, and the largest. Each takes a graph for every stage.
# Temperature, top-k, top-p and min-p. The first row has the most stages, as it is a size alone.
_RANDOM_ROWS = ((0.7, 5, 0.8, 0), (1.5, 0, 0.5, 0), (1, 0, 1, 0.5), (1.2, 9, 1, 0.1), (1, 0, 1, 0))
_NUM_ROWS = len(_RANDOM_ROWS) + 3  # one is greedy, one has its token forced, and one overflowed
_NUM_LIKELY = 32


class _Example:
    """Holds rows that need every stage. A few tokens stand out, so rounding decides nothing.

    All rows share their logits, counts and masks, which keeps it small at any batch size.
    """

    def __init__(self, shape: SamplerShape) -> None:
        generator, vocab_size = np.random.default_rng(0), shape.vocab_size
        self._shape = shape
        # In descending order of their logits.
        self.likely = likely = np.resize(generator.permutation(vocab_size), _NUM_LIKELY)
        self.logits = np.full(vocab_size, -20, np.float32)
        self.logits[likely] = 2 - np.arange(_NUM_LIKELY) / 8
        self.counts = np.zeros(vocab_size, np.float32)
        self.counts[likely[::2]] = np.resize([IN_PROMPT, 1, 3 + IN_PROMPT], _NUM_LIKELY // 2)
        allowed = np.ones((2, shape.mask_words * 32), bool)
        allowed[0, likely[3::7]] = allowed[1, likely[4::7]] = False
        self.masks = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
        self.newest = shape.triggers[0] if shape.triggers else 1

    def settings(self, rows: int) -> np.ndarray:
        """Return rows that all have slot 0."""
        shape = self._shape
        settings = column.neutral_settings(_NUM_ROWS, 0, shape.vocab_size, len(shape.triggers))
        for row, (temperature, top_k, top_p, min_p) in zip(settings, _RANDOM_ROWS, strict=False):
            column.set_random(row, temperature, top_k or shape.vocab_size, top_p, min_p)
        settings[:, column.REPETITION_PENALTY : column.PRESENCE_PENALTY + 1] = 1.3, 0.11, 0.23
        settings[:, [column.ALLOWED_MASK, column.GRAMMAR_MASK]] = 1, shape.first_grammar_mask
        settings[1, column.NAMES_LOGPROBS] = 1
        settings[1:4, column.NUM_DRAFTS] = np.minimum([1, 2, shape.max_drafts], shape.max_drafts)
        settings[-2, column.FORCED + 1 : column.FORCED + 2] = 1 + self.likely[-1]
        settings = np.resize(settings, (rows, settings.shape[1]))
        seeds = np.arange(rows, dtype=np.int64)
        settings[:, column.NOISE : column.FORCED] = draw.noise_offsets(seeds, seeds)
        return settings

    def bars(self, padding: np.ndarray) -> np.ndarray:
        """Return bars for row 0: one that holds twice over, one that holds, and one that fails."""
        bars, newest = padding.copy(), self.newest
        bars[0, :4], bars[2, :4] = self.likely[[1, 1, 5, 7]], (ALWAYS, newest, newest, newest + 1)
        return bars

    def write(
        self, stages: Stages, rows: int, upload: Callable[[Tensor, np.ndarray], None]
    ) -> None:
        """Set all that the stages read for so many rows."""
        upload(stages.settings[:rows], self.settings(rows))
        upload(stages.logits[0], self.logits)
        stages.logits[1:rows] = stages.logits[:1]
        stages.raw_logits[:rows] = stages.logits[:rows]
        upload(stages.counts[0], self.counts)
        upload(stages.masks[1], self.masks[0])
        upload(stages.masks[self._shape.first_grammar_mask], self.masks[1])
        upload(stages.named_ids[0], np.resize(self.likely[::-1], stages.named_ids.shape[1]))
        if self._shape.max_drafts:  # one of them twice
            upload(stages.drafts[0], np.resize(self.likely[[9, 9, 2]], self._shape.max_drafts))
        stages.newest_tokens[:1].fill_(self.newest)
        stages.tokens.zero_()


def _copy_on_host(target: Tensor, values: np.ndarray) -> None:
    target.copy_(torch.from_numpy(values))


def _outcome(stages: Stages, example: _Example, run: Callable[[Stage], Tensor]) -> Tensor:
    """Run every stage, and return what they left in each row, on the host."""
    found = []
    for stage in Stage:
        report = run(stage)
        if stage is Stage.DRAW:  # whose tokens the next stage overwrites
            found.append(stages.tokens.float())
    likely = torch.from_numpy(example.likely).int().to(report.device)
    found += [stages.logits.index_select(1, likely), report[:, : FIRST_LOGPROB + 16]]
    return torch.cat([each[: len(report)].cpu() for each in found], dim=1).clamp_(min=-1e30)


@torch.inference_mode()
def confirm(sampler: DeviceSampler) -> None:
    """Raise TrialError unless the card samples as the host does."""
    shape = sampler.shape._replace(max_rows=_NUM_ROWS, num_slots=_NUM_ROWS)
    example, device = _Example(shape), sampler.device
    card = Stages(shape, device.torch_device, sampler.weigh)
    host = Stages(shape, torch.device("cpu"), native_top_k_top_p)
    outcomes = []
    for stages, upload in (card, device.upload_into), (host, _copy_on_host):
        example.write(stages, _NUM_ROWS, upload)
        stages.logits[-1, :1].fill_(torch.finfo(shape.dtype).max)  # an overflow that saturated
        # A slot for each row, as which of several writes to one slot lasts is not defined.
        stages.settings[:, column.SLOT] = torch.arange(_NUM_ROWS, device=stages.settings.device)
        for table in stages.counts, stages.named_ids, stages.newest_tokens:
            table[1:] = table[:1]
        if shape.max_drafts:
            stages.drafts[1:] = stages.drafts[:1]
        max_abs = native_row_max_abs if stages is host else sampler.row_max_abs
        marks = stages.raw_logits[:, :1]
        torch.maximum(max_abs(stages.logits.to(shape.dtype)), marks, out=stages.max_abs)
        bars = torch.from_numpy(example.bars(sampler.no_bars)).to(stages.logits.device)
        found = _outcome(stages, example, partial(run_stage, stages, size=_NUM_ROWS, bars=bars))
        counted = stages.counts.cpu()[:, example.likely], stages.newest_tokens.cpu()[:, None]
        overflowed = ~(stages.report.cpu()[-1, :1] < torch.finfo(shape.dtype).max)
        # The rest of the row that overflowed is all ties.
        parts = (each[: _NUM_ROWS - 1].flatten() for each in (found, *counted))
        outcomes.append(torch.cat((*parts, overflowed)))
    allowed = TOLERANCE[torch.float16]  # less than one id differs from the next
    _require_close(outcomes[0], outcomes[1], allowed)
    middle = shape.vocab_size // 2  # so that a rounded index stays within its tensor
    for token, barred in (middle, middle - 1), (middle - 1, middle):
        _confirm_highest_places(sampler, token, barred)


def _confirm_highest_places(sampler: DeviceSampler, token: int, barred: int) -> None:
    """Bar a token, and choose and count another, in the last row and slot of the real tensors.

    Their places in the flat tensors can exceed 2**24, where float32 has no odd numbers. A card that
    computes indices in that type would take a neighbouring token.
    """
    stages, shape, device = sampler.stages, sampler.shape, sampler.device
    row, slot = shape.max_rows - 1, shape.num_slots - 1
    rows = slice(max(shape.max_rows - ROWS_AT_ONCE, 0), shape.max_rows)
    settings = sampler.neutral[rows].copy()
    settings[-1, [column.SLOT, column.FREQUENCY_PENALTY]] = slot, 0.25
    logits = np.zeros(shape.vocab_size, np.float32)
    logits[[token, barred]] = 1, 2
    bars = np.array([[row * shape.vocab_size + barred], [slot], [ALWAYS]])
    device.upload_into(stages.settings[rows], settings)
    device.upload_into(stages.logits[row], logits)
    stages.counts[slot].zero_()

    stages.apply_bars(device.upload(bars, torch.int32))
    stages.finish(rows)
    stages.penalize_frequency(slice(row, row + 1))  # which shows what was counted

    parts = stages.logits[row], stages.report[row, TOKEN:], stages.newest_tokens[slot : slot + 1]
    found = torch.cat([part.cpu().float() for part in parts])
    expected = np.concatenate((logits, (token, 1, token)), dtype=np.float32)
    expected[[token, barred]] = 0.75, BARRED
    _require_close(found.clamp_(min=-1e30), torch.from_numpy(expected).clamp_(min=-1e30), 0.01)


def _require_close(found: Tensor, expected: Tensor, allowed: float) -> None:
    if not torch.allclose(found, expected, rtol=0, atol=allowed):
        raise TrialError("it differs from the host's")


@torch.inference_mode()
def capture(sampler: DeviceSampler, model_sizes: Sequence[int]) -> None:
    """Capture each stage at a few sizes. If one fails, the sampler runs eagerly."""
    if not model_sizes:
        return
    rows = 1 + sampler.shape.max_drafts  # of a request
    largest = min(model_sizes[-1] * rows, sampler.shape.max_rows)
    sizes = [size * rows for size in _GRAPH_SIZES if size * rows < largest] + [largest]
    example = _Example(sampler.shape)
    try:
        graphs = Graphs[tuple[Stage, int]](sampler.device, tolerance=0)
        for size in reversed(sizes):
            _capture_size(sampler, graphs, size, example)
    except TrialError as error:
        logger.warning("Sampling runs eagerly, and not from graphs: %s.", error)
        return
    sampler.graphs, sampler.sizes = graphs, sizes


def _capture_size(
    sampler: DeviceSampler, graphs: Graphs[tuple[Stage, int]], size: int, example: _Example
) -> None:
    """Capture the stages on neutral inputs, and compare their replays on the example."""
    stages, upload = sampler.stages, sampler.device.upload_into
    run_eagerly = partial(run_stage, stages, size=size, bars=sampler.bars)

    def key(stage: Stage) -> tuple[Stage, int]:
        return stage, 0 if stage is Stage.BARS else size

    def replay(stage: Stage) -> Tensor:
        graphs[key(stage)].replay()
        return graphs[key(stage)].result

    def outcome(run: Callable[[Stage], Tensor]) -> Tensor:
        example.write(stages, size, upload)
        upload(sampler.bars, example.bars(sampler.no_bars))
        return _outcome(stages, example, run)

    # Operators set themselves up in this first call, which no graph could hold.
    expected = run_on_all_ranks(lambda: outcome(run_eagerly))
    upload(stages.settings[:size], sampler.neutral[:size])
    upload(sampler.bars, sampler.no_bars)
    for stage in Stage:
        if key(stage) not in graphs:
            graphs[key(stage)] = graphs.capture(partial(run_eagerly, stage))
    run_on_all_ranks(lambda: require_agreement(outcome(replay), expected, tolerance=0))


def profile(sampler: DeviceSampler, logits: Tensor, max_logprobs: int) -> None:
    """Sample in the way that takes the most memory."""
    vocab_size = sampler.shape.vocab_size
    top = vocab_size if max_logprobs < 0 else min(max_logprobs, vocab_size)
    stages = ~Stage.BARS  # whose memory is slight
    inputs = StepInputs(sampler.neutral[: len(logits)], stages.value)
    sampler.sample(logits, logits, inputs._replace(num_top_logprobs=top, num_logprobs=top))
