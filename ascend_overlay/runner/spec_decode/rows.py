"""Shows the sampler each position to verify as a request of its own, and accepts drafts.

Every row is sampled as it would be without drafts, and a draft stands if it equals the token that
was sampled before it. For a drafter that proposes its argmax, that is rejection sampling. Noise
follows from the seed and the position, so a seeded request gets the text that it would get anyway.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from vllm.v1.core.sched.output import GrammarOutput
from vllm.v1.worker.cpu.input_batch import InputBatch

from ascend_overlay.runner.host_ops.ragged import flatten


class Rows(NamedTuple):
    """Holds a row of logits for each request's newest token, and one for each of its drafts.

    Requests with 2 and 0 drafts give `requests` [0, 0, 0, 1], `numbers` [0, 1, 2, 0] and `starts`
    [0, 3, 4]. In `batch`, a row's index serves as its request id.
    """

    batch: InputBatch
    num_drafts: np.ndarray  # by request, as scheduled, so with padding
    starts: np.ndarray
    requests: np.ndarray  # by row, as are the rest
    numbers: np.ndarray  # how many of its request's drafts a row has read
    tokens: np.ndarray  # its place among the step's tokens

    def grammars(self, given: GrammarOutput | None, req_ids: list[str]) -> GrammarOutput | None:
        """Return a mask for each row. vLLM gives every request as many as it could have rows."""
        if given is None or not given.structured_output_request_ids:
            return None
        stride = len(given.grammar_bitmask) // len(given.structured_output_request_ids)
        requests = indices_of(given.structured_output_request_ids, req_ids)
        owners, numbers = flatten(1 + self.num_drafts[requests])
        rows = self.starts[requests[owners]] + numbers
        return GrammarOutput(list(map(str, rows)), given.grammar_bitmask[owners * stride + numbers])

    def accept(
        self, sampled: np.ndarray, drafts: np.ndarray, limits: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' tokens by request, and how many of its first `limits` drafts stand.

        Drafts [7, 8, 9] and sampled tokens [7, 5, 9, 4] give 1, so the output is [7, 5].
        """
        tokens = np.zeros((len(drafts), 1 + drafts.shape[1]), np.int64)
        tokens[self.requests, self.numbers] = sampled
        agrees = (tokens[:, :-1] == drafts) & (np.arange(drafts.shape[1]) < limits[:, None])
        return tokens, agrees.cumprod(axis=1).sum(axis=1)


def rows_to_verify(batch: InputBatch, num_drafts: np.ndarray) -> Rows:
    """Return the rows of a batch whose requests end with so many drafts."""
    requests, numbers = flatten(1 + num_drafts)
    tokens = (batch.query_start_loc_np[1:] - 1 - num_drafts)[requests] + numbers
    slots = batch.idx_mapping_np[requests]
    seq_lens = torch.from_numpy((batch.positions.numpy()[tokens] + 1).astype(np.int32))
    one_each = np.arange(len(tokens) + 1, dtype=np.int32)
    by_row = replace(
        batch,
        req_ids=list(map(str, range(len(tokens)))),
        num_reqs=len(tokens),
        idx_mapping=torch.from_numpy(slots),
        idx_mapping_np=slots,
        expanded_idx_mapping=torch.from_numpy(slots),
        expanded_local_pos=torch.from_numpy(numbers.astype(np.int32)),
        seq_lens=seq_lens,
        seq_lens_cpu_upper_bound=seq_lens,
        prefill_len_np=batch.prefill_len_np[requests],
        logits_indices=torch.from_numpy(tokens),
        cu_num_logits=torch.from_numpy(one_each),
        cu_num_logits_np=one_each,
    )
    starts = np.append(0, (1 + num_drafts).cumsum())
    return Rows(by_row, num_drafts, starts, requests, numbers, tokens)


def indices_of(wanted: list[str], req_ids: list[str]) -> np.ndarray:
    """Return where each wanted request stands among `req_ids`."""
    index_of = {req_id: index for index, req_id in enumerate(req_ids)}
    return np.array([index_of[req_id] for req_id in wanted], np.intp)
