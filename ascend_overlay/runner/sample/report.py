"""Reads the one tensor that the card's sampler sends to the host in a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors

from ascend_overlay.devices.sampling.stages import (
    FIRST_LOGPROB,
    MAX_ABS,
    PROCESSED_LOGIT,
    RANK,
    TOKEN,
)
from ascend_overlay.runner.sample.request_failures import LEAST_LOGIT, Failure


class SamplingResult(NamedTuple):
    """Holds one step's results on the host. It has a row for an unfinished prefill too."""

    tokens: Tensor  # int64, [rows, 1]
    logprobs: LogprobsTensors | None
    non_finite: set[str]  # request ids
    failures: dict[str, Failure]  # by request id


class ReportReader(NamedTuple):
    """Reads one step's report. It shares nothing that a later step changes."""

    req_ids: Sequence[str]
    is_wanted: np.ndarray  # whether each row's request gets the card's token
    limit: float  # a row of logits with this magnitude has overflowed
    num_named_logprobs: np.ndarray
    refused_ends: Sequence[tuple[np.ndarray, int]]  # rows, and a forced token that they cannot take

    def __call__(self, report: Tensor) -> SamplingResult:
        """Read the host's copy of the report. The result does not refer to its memory."""
        values = report.numpy()
        tokens = values[:, TOKEN].astype(np.int64)
        non_finite = {
            self.req_ids[row] for row in np.flatnonzero(~(values[:, MAX_ABS] < self.limit))
        }
        failures: dict[str, Failure] = {}
        for rows, token in self.refused_ends:
            failures |= self._fail(rows[tokens[rows] == token], Failure.FORCED_TOKEN_REFUSED)
        if len(rows := np.flatnonzero(values[:, PROCESSED_LOGIT] < LEAST_LOGIT)):
            failures |= self._fail(rows, Failure.NO_TOKEN_LEFT)
        logprobs = self._logprobs(values) if values.shape[1] > RANK else None
        return SamplingResult(torch.from_numpy(tokens[:, None]), logprobs, non_finite, failures)

    def _fail(self, rows: np.ndarray, failure: Failure) -> dict[str, Failure]:
        return {self.req_ids[row]: failure for row in rows[self.is_wanted[rows]]}

    def _logprobs(self, values: np.ndarray) -> LogprobsTensors:
        ids, scores = values[:, FIRST_LOGPROB::2], values[:, FIRST_LOGPROB + 1 :: 2]
        num_named = self.num_named_logprobs[:, None]
        is_padding = (num_named > 0) & (np.arange(ids.shape[1]) > num_named)
        parts = (
            np.where(is_padding, 0, ids).astype(np.int64),
            np.where(is_padding | (scores < LEAST_LOGIT), np.float32(-np.inf), scores),
            values[:, RANK].astype(np.int64),
        )
        return LogprobsTensors(*map(torch.from_numpy, parts))


class LaunchedSampling(NamedTuple):
    """Holds what the card will have sampled, once it has run the work queued so far.

    The tokens are in `SplitSampler.newest_tokens` by then, and in the report.
    """

    report: Tensor  # on the card. The next step's sampling overwrites it, so queue its copy first.
    read: ReportReader
