"""Reads the one tensor that the card's sampler sends to the host in a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.v1.outputs import LogprobsTensors

from ascend_overlay.runner.sample.request_failures import Failure


class SamplingResult(NamedTuple):
    """Holds one step's results on the host. It has a row for an unfinished prefill too."""

    tokens: Tensor  # int64, [rows, 1]
    logprobs: LogprobsTensors | None
    non_finite: set[str]  # request ids
    failures: dict[str, Failure]  # by request id


class ReportReader(NamedTuple):
    """Reads one step's report. It shares nothing that a later step changes."""

    req_ids: Sequence[str]
    num_logprobs: int | None
    limit: float  # a row of logits with this magnitude has overflowed

    def __call__(self, report: Tensor) -> SamplingResult:
        """Read the host's copy of the report. The result does not refer to its memory."""
        values = report.numpy()
        width = 1 + (self.num_logprobs or 0)
        ids = values[:, 1 : 1 + width].astype(np.int64)
        logprobs = None
        if self.num_logprobs is not None:
            parts = ids, values[:, 1 + width : -1].copy(), values[:, -1].astype(np.int64)
            logprobs = LogprobsTensors(*map(torch.from_numpy, parts))
        non_finite = {self.req_ids[row] for row in np.flatnonzero(~(values[:, 0] < self.limit))}
        return SamplingResult(torch.from_numpy(ids[:, :1].copy()), logprobs, non_finite, {})


class LaunchedSampling(NamedTuple):
    """Holds what the card will have sampled, once it has run the work queued so far.

    The next step's sampling may overwrite both tensors, so queue their copies before it.
    """

    tokens: Tensor  # on the card: int32, [rows]
    report: Tensor  # on the card: float32, contiguous, with a row for each request
    read: ReportReader
