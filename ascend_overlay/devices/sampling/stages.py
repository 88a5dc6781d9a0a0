"""Holds the tensors that sampling works on, and the stages that it runs over them.

The tensors keep their addresses, so that each stage can be a graph. A step runs only the stages
that one of its requests needs, and those leave the other rows' results as they would be without.
"""

from collections.abc import Sequence
from enum import IntFlag, auto
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.ops.top_k_top_p import TopKTopPKernel
from ascend_overlay.devices.sampling import draw
from ascend_overlay.devices.sampling import settings as column
from ascend_overlay.devices.sampling.draw import bounded, take
from ascend_overlay.devices.sampling.settings import NUM_CANDIDATES, Method
from ascend_overlay.math_utils import cdiv

BARRED = torch.finfo(torch.float32).min  # stands for -inf, which the 310P lacks
IN_PROMPT = 0.5  # the count of a token that only the prompt has. Its floor counts the outputs.
ALWAYS = -1  # the trigger of a bar that holds whatever the newest token is
MASK_BITS = 32
# The columns of the report. With logprobs, an id and its score follow for the token and each other.
MAX_ABS, TOKEN, PROCESSED_LOGIT, RANK, FIRST_LOGPROB = range(5)


class Stage(IntFlag):
    """Names the stages, in the order in which they run.

    vLLM bars tokens before the penalties too. The result is the same, and this way no penalty
    scales BARRED.
    """

    REPETITION = auto()
    FREQUENCY = auto()  # and presence
    MASKS = auto()
    BARS = auto()
    DRAW_CANDIDATES = auto()
    DRAW = auto()
    FILTER_AND_DRAW = auto()  # serves the rows of DRAW too
    FINISH = auto()
    LOGPROBS = auto()


class SamplerShape(NamedTuple):
    """Holds the sizes of a sampler's tensors."""

    dtype: torch.dtype  # of the model's logits
    vocab_size: int
    max_rows: int  # of logits in a step
    num_slots: int
    max_named_logprobs: int
    normalize: bool  # whether to report logprobs, and not logits
    triggers: Sequence[int] = ()  # the tokens that can change which one is forced next
    max_drafts: int = 0  # of a request in one step, each of which adds a row

    @property
    def spare_slot(self) -> int:
        """Return the slot that takes the writes of rows whose token no request gets."""
        return self.num_slots

    @property
    def mask_words(self) -> int:
        return cdiv(self.vocab_size, MASK_BITS)

    @property
    def first_grammar_mask(self) -> int:
        return 1 + self.num_slots


class Stages:
    """Applies a step's settings to its logits. Each method takes a slice of the rows."""

    def __init__(self, shape: SamplerShape, device: torch.device, weigh: TopKTopPKernel) -> None:
        def zeros(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=device)

        self.shape, self._weigh = shape, weigh
        rows, slots, vocab_size = shape.max_rows, shape.num_slots + 1, shape.vocab_size
        # By row. A step fills the first four.
        self.settings = zeros(rows, column.FORCED + 1 + len(shape.triggers))
        self.logits = zeros(rows, vocab_size)
        self.raw_logits = zeros(rows, vocab_size, dtype=shape.dtype)  # only for logprobs
        self.max_abs = zeros(rows, 1)
        self.tokens = zeros(rows, 1, dtype=torch.int32)
        self.report = zeros(rows, RANK)
        # By slot.
        self.newest_tokens = zeros(slots, dtype=torch.int32)
        self.counts = zeros(slots, vocab_size)
        self.named_ids = zeros(slots, shape.max_named_logprobs, dtype=torch.int32)
        self.drafts = zeros(slots, shape.max_drafts, dtype=torch.int32)
        # A set bit allows a token. After row 0 come the slots' masks, then the step's grammars.
        num_masks = shape.first_grammar_mask + rows
        self.masks = zeros(num_masks, shape.mask_words, dtype=torch.int32).fill_(-1)

        self._bits = (1 << torch.arange(MASK_BITS, device="cpu")).int().to(device)
        self._noise = torch.from_numpy(draw.noise_table(vocab_size)).to(device)
        self._triggers = torch.tensor(shape.triggers, dtype=torch.int32, device="cpu").to(device)
        self._draft_numbers = torch.arange(shape.max_drafts, device="cpu").float().to(device)
        self._row_starts = (torch.arange(rows, device="cpu") * vocab_size).int().to(device)

    def penalize_repetition(self, rows: slice) -> None:
        logits, penalty = self.logits[rows], self._setting(rows, column.REPETITION_PENALTY)
        is_new = self._counts(rows) == 0
        logits.div_(torch.where(logits > 0, penalty, 1 / penalty).masked_fill_(is_new, 1))

    def penalize_frequency(self, rows: slice) -> None:
        logits, counts = self.logits[rows], self._counts(rows).floor_()
        logits.addcmul_(counts, self._setting(rows, column.FREQUENCY_PENALTY), value=-1)
        logits.addcmul_(
            counts.clamp_(max=1), self._setting(rows, column.PRESENCE_PENALTY), value=-1
        )

    def apply_masks(self, rows: slice) -> None:
        """Bar what `allowed_token_ids` or a grammar does not allow."""
        words = self._mask(rows, column.ALLOWED_MASK) & self._mask(rows, column.GRAMMAR_MASK)
        self._bar_unset(self.logits[rows], words)

    def apply_bars(self, bars: Tensor) -> None:
        """Bar single tokens. `bars` is int32 [3, n]: places in the flat logits, slots and triggers.

        A bar holds if its slot's newest token is its trigger.
        """
        places, slots, triggers = bars
        holds = (self.newest_tokens.index_select(0, slots) == triggers) | (triggers == ALWAYS)
        self.logits.view(-1).index_add_(0, places, holds.float() * BARRED)

    def draw_from_candidates(self, rows: slice) -> None:
        """Draw among the largest logits, which takes one pass over the vocabulary."""
        logits = self.logits[rows]
        count = min(NUM_CANDIDATES, logits.shape[1])
        # In the order of their ids, which decides among equal logits. That of topk is not defined.
        ids = logits.topk(count, sorted=False).indices.int().float()
        ids = bounded(ids.topk(count, largest=False).values, logits.shape[1])
        weights = self._filtered(rows, take(logits, ids))
        noise = draw.exponential_noise(self._noise, self._offsets(rows), ids)
        self.tokens[rows] = take(ids, draw.race(weights, noise))

    def draw(self, rows: slice) -> None:
        self._draw_from(rows, self._scaled(rows, self.logits[rows]).softmax(-1))

    def filter_and_draw(self, rows: slice) -> None:
        self._draw_from(rows, self._filtered(rows, self.logits[rows]))

    def finish(self, rows: slice) -> None:
        """Choose the greedy and forced tokens, count each row's token, and write the report."""
        logits, vocab_size = self.logits[rows], self.shape.vocab_size
        best = bounded(logits.argmax(-1, keepdim=True), vocab_size)
        tokens = torch.where(self._uses(rows, Method.GREEDY), best, self.tokens[rows])
        processed = take(logits, tokens)
        if self.shape.triggers:
            is_newest = self._by_slot(self.newest_tokens, rows)[:, None] == self._triggers
            change = (self.settings[rows, column.FORCED + 1 :] * is_newest).sum(-1, keepdim=True)
            forced = self._setting(rows, column.FORCED) + change
            tokens = torch.where(forced == column.NO_TOKEN, tokens, forced.int())
        self.tokens[rows] = tokens

        slots, counts = self.settings[rows, column.SLOT].int(), self.counts.view(-1)
        if self.shape.max_drafts:  # a token after a draft may be dropped, so the host counts it
            slots.masked_fill_(self.settings[rows, column.NUM_DRAFTS] > 0, self.shape.spare_slot)
        self.newest_tokens.index_copy_(0, slots.long(), tokens[:, 0])
        places = slots * vocab_size + tokens[:, 0]
        counts.index_copy_(0, places.long(), counts.index_select(0, places) + 1)
        self.report[rows] = torch.cat((self.max_abs[rows], tokens.float(), processed), dim=1)

    def report_logprobs(self, rows: slice, top: int) -> Tensor:
        """Return the report with logprobs: of the `top` best tokens, or those that a row names."""
        logits, tokens = self.raw_logits[rows].float(), self.tokens[rows]
        self._bar_unset(logits, self._mask(rows, column.GRAMMAR_MASK))  # vLLM counts that as raw
        best, named = logits.topk(max(top, 1)).indices.int(), self._by_slot(self.named_ids, rows)
        width = max(best.shape[1], named.shape[1])
        best, named = (functional.pad(ids, (0, width - ids.shape[1])) for ids in (best, named))
        others = torch.where(self._setting(rows, column.NAMES_LOGPROBS) == 0, best, named)
        ids = bounded(torch.cat((tokens, others), dim=1), logits.shape[1])
        rank = (logits >= take(logits, tokens)).float().sum(-1, keepdim=True)
        scores = take(logits.log_softmax(-1) if self.shape.normalize else logits, ids)
        pairs = torch.stack((ids.float(), scores), dim=2).flatten(1)
        return torch.cat((self.report[rows], rank, pairs), dim=1)

    def _setting(self, rows: slice, index: int) -> Tensor:
        return self.settings[rows, index : index + 1]

    def _uses(self, rows: slice, method: Method) -> Tensor:
        return self._setting(rows, column.METHOD) == int(method)

    def _offsets(self, rows: slice) -> Tensor:
        return self.settings[rows, column.NOISE : column.FORCED]

    def _by_slot(self, table: Tensor, rows: slice) -> Tensor:
        return table.index_select(0, self.settings[rows, column.SLOT].int())

    def _counts(self, rows: slice) -> Tensor:
        """Return a copy of each row's counts, with the drafts that come before its token."""
        counts = self._by_slot(self.counts, rows)
        if self.shape.max_drafts:
            places = self._by_slot(self.drafts, rows) + self._row_starts[: len(counts), None]
            is_before = self._draft_numbers < self._setting(rows, column.NUM_DRAFTS)
            counts.view(-1).index_add_(0, places.flatten(), is_before.float().flatten())
        return counts

    def _mask(self, rows: slice, index: int) -> Tensor:
        return self.masks.index_select(0, self.settings[rows, index].int())

    def _bar_unset(self, logits: Tensor, words: Tensor) -> None:
        is_unset = (words[:, :, None] & self._bits) == 0
        logits.masked_fill_(is_unset.flatten(1)[:, : logits.shape[1]], BARRED)

    def _scaled(self, rows: slice, logits: Tensor) -> Tensor:
        """Return a copy of the logits with temperature and min-p applied."""
        scaled = logits / self._setting(rows, column.TEMPERATURE)
        floor = scaled.amax(-1, keepdim=True) + self._setting(rows, column.LOG_MIN_P)
        return scaled.masked_fill_(scaled < floor, BARRED)

    def _filtered(self, rows: slice, logits: Tensor) -> Tensor:
        """Return the logits' weights after temperature, min-p, top-k and top-p."""
        top_k = self.settings[rows, column.TOP_K].clamp(max=logits.shape[1]).int()
        return self._weigh(self._scaled(rows, logits), top_k, self.settings[rows, column.TOP_P])

    def _draw_from(self, rows: slice, weights: Tensor) -> None:
        drawn = draw.race_in_levels(weights, self._noise, self._offsets(rows))
        is_wanted = self._uses(rows, Method.FROM_VOCABULARY)
        self.tokens[rows] = torch.where(is_wanted, drawn, self.tokens[rows])
