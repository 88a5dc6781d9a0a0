"""Finds, in the runner, the requests that must fail, and flags them in its output."""

from enum import IntEnum

import numpy as np
import torch
from torch import Tensor
from vllm.outputs import RequestError
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.outputs import ModelRunnerOutput, PoolerOutput
from vllm.v1.pool.late_interaction_runner import LateInteractionRunner
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.logits_processors import LogitsContext, LogitsProcessor
from vllm.v1.worker.cpu.sampler import SamplerOutput

from ascend_overlay.devices.sampling.stages import MASK_BITS
from ascend_overlay.math_utils import cdiv

# A lower logit counts as -inf, which dividing by the temperature could make it.
LEAST_LOGIT = -1e36
_CONSTRAINTS = ("allowed_token_ids", "bad_words", "min_tokens", "logit_bias")


class Failure(IntEnum):
    """Why a request failed.

    It travels in `num_nans_in_logits`, the one field of the runner's output that can flag a
    request. Negative values cannot be taken for counts.
    """

    NO_TOKEN_LEFT = -1
    NO_QUERY = -2
    FORCED_TOKEN_REFUSED = -3
    NO_WEIGHTS = -4

    def error(self, params: SamplingParams | None) -> RequestError:
        """Returns the error for the client, which gets status 400 if the request is at fault."""
        if self is Failure.NO_WEIGHTS:
            message = (
                "The engine has no weights to serve, as after sleep at level 2. Call "
                "reload_weights through collective_rpc, until it has been given all of them."
            )
            return RequestError("no_weights", message, retryable=True)
        if self is Failure.NO_QUERY:
            message = (
                "late_interaction_params names no cached query that fits this document. "
                "Send the query first, with the same dimensions."
            )
        elif self is Failure.FORCED_TOKEN_REFUSED:
            message = (
                "thinking_token_budget is spent, but structured_outputs does not allow the token "
                "that ends thinking here. Drop the budget, or let the grammar allow that token."
            )
        else:
            message = f"No token can come next under {_constraints(params)}. Relax or correct that."
        return RequestError("validation_error", message)


def _constraints(params: SamplingParams) -> str:
    names = [name for name in _CONSTRAINTS if getattr(params, name)]
    if structure := params.structured_outputs:
        schema = structure.json is not None
        names.append("the JSON schema" if schema else "the grammar of structured_outputs")
    return " and ".join(names) or "the request's sampling parameters"


class BarredTokensCheck(LogitsProcessor):
    """Notes the rows in which every token is barred, for which the sampler would give token 0.

    It must be the last of the host sampler's logits processors. For the card's rows, the report
    tells the same.
    """

    def __init__(self) -> None:
        self._rows: list[int] = []
        self.failures: dict[str, Failure] = {}

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        # A grammar is applied before the processors, and would not make the sampler run them.
        return sampling_params.structured_outputs is not None

    def apply(self, logits: Tensor, ctx: LogitsContext) -> Tensor:
        self._rows = (logits.numpy().max(axis=1) < LEAST_LOGIT).nonzero()[0].tolist()
        return logits

    def note_failures(
        self, batch: InputBatch, output: SamplerOutput, grammars: GrammarOutput | None
    ) -> None:
        """Names the failures of the batch just sampled. An unfinished prefill draws no token."""
        failures = {}
        if grammars is not None:  # only a thinking budget can choose a token that a grammar bars
            masks = grammars.grammar_bitmask
            for req_id, mask in zip(grammars.structured_output_request_ids, masks, strict=True):
                row = batch.req_ids.index(req_id)
                if not is_allowed(mask, int(output.sampled_token_ids[row, 0])):
                    failures[row] = Failure.FORCED_TOKEN_REFUSED
        failures |= dict.fromkeys(self._rows, Failure.NO_TOKEN_LEFT)
        self._rows = []
        for row, failure in failures.items():
            if output.num_sampled[row]:
                self.failures[batch.req_ids[row]] = failure


def is_allowed(masks: np.ndarray, token: int) -> np.ndarray:
    """Return whether a grammar's bit mask allows the token, or whether each of several does."""
    return np.asarray((masks[..., token // MASK_BITS] >> token % MASK_BITS) & 1 == 1)


class LateInteractionByRequest(LateInteractionRunner):
    """Scores each document alone, so that one without a matching query fails alone."""

    def __init__(self) -> None:
        super().__init__(enable_flash=False)  # a Triton kernel
        self.failures: dict[str, Failure] = {}

    def postprocess_pooler_output(
        self,
        raw_pooler_output: PoolerOutput,
        pooling_params: list[PoolingParams],
        req_ids: list[str],
        finished_mask: list[bool],
    ) -> PoolerOutput:
        if isinstance(raw_pooler_output, Tensor):
            return raw_pooler_output
        outputs = list(raw_pooler_output)
        for row, req_id in enumerate(req_ids):
            try:
                (outputs[row],) = super().postprocess_pooler_output(
                    [outputs[row]], [pooling_params[row]], [req_id], [finished_mask[row]]
                )
            except (ValueError, IndexError, RuntimeError):  # no such query, or shapes that differ
                self.failures[req_id] = Failure.NO_QUERY
        return outputs


def report_failures(output: ModelRunnerOutput, failures: dict[str, Failure]) -> None:
    """Moves the failures into the step's output. A count of NaNs that is there already stays."""
    while failures:
        req_id, failure = failures.popitem()
        counts = output.num_nans_in_logits = output.num_nans_in_logits or {}
        counts[req_id] = counts.get(req_id) or failure.value


class NonFiniteReport(dict[str, int]):
    """Is a `num_nans_in_logits` that also names the blocks which the flagged requests just wrote.

    The scheduler cannot tell those once a request has been aborted, and other requests of the same
    step may have hit them in the prefix cache.
    """

    written_blocks: frozenset[int] = frozenset()


def report_non_finite(
    output: ModelRunnerOutput,
    req_ids: set[str],
    batch: InputBatch,
    tables: list[tuple[Tensor, int]],
) -> None:
    """Flag requests in the step's output. `tables` has each group's block table and block size."""
    report = NonFiniteReport(output.num_nans_in_logits or {})
    blocks: set[int] = set()
    for req_id in req_ids:
        row = batch.req_ids.index(req_id)
        start = int(batch.num_computed_tokens_np[row])  # `seq_lens` may be a later step's by now
        end = start + int(batch.num_scheduled_tokens[row])
        for table, size in tables:
            blocks.update(table[row, start // size : cdiv(end, size)].tolist())
        report[req_id] = 1
    report.written_blocks = frozenset(blocks - {0})
    output.num_nans_in_logits = report


def non_finite_prompt_logprobs(output: ModelRunnerOutput) -> set[str]:
    """Return the requests whose prompt logprobs are not finite."""
    ranked = output.prompt_logprobs_dict.items()
    failed = {req_id for req_id, found in ranked if not found.logprobs.isfinite().all()}
    named = output.prompt_token_id_logprobs_dict.items()  # which are padded with -inf
    return failed | {req_id for req_id, values in named if not (values < torch.inf).all()}
