"""Divides a step's batch into the parts that different kernels serve."""

from collections.abc import Callable, Iterator
from enum import Enum, auto
from itertools import pairwise
from typing import TypeVar

import numpy as np

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.kernels import MAX_PREFILL_LEN, MAX_REQUESTS

T = TypeVar("T")


class Phase(Enum):
    DECODE = auto()  # a row for each token
    PREFILL_NO_CACHE = auto()  # nothing cached, and no request above MAX_PREFILL_LEN
    LONG_PREFILL_NO_CACHE = auto()  # nothing cached, and one request above that
    CHUNKED = auto()


def count_decodes(query_lens: np.ndarray, decode_query_len: int = 1) -> int:
    """Count the leading requests that have at most a decode's tokens. vLLM puts those first."""
    longer = np.flatnonzero(query_lens > decode_query_len)
    return int(longer[0]) if len(longer) else len(query_lens)


def prepare_parts(
    batch: Batch, prepare: Callable[[Phase, Batch], T], decode_query_len: int = 1
) -> list[tuple[slice, T]]:
    """Return each part's tokens, beside what `prepare` makes of the part."""
    parts = []
    start = 0
    for phase, part in _divide(batch, decode_query_len):
        parts.append((slice(start, start + part.num_tokens), prepare(phase, part)))
        start += part.num_tokens
    return parts


def _divide(batch: Batch, decode_query_len: int) -> Iterator[tuple[Phase, Batch]]:
    num_decodes = count_decodes(batch.query_lens, decode_query_len)
    if num_decodes:
        for part in _within_request_limit(batch.take(slice(num_decodes)).one_token_a_row()):
            yield Phase.DECODE, part
    has_no_cache = batch.query_lens == batch.context_lens
    long = np.flatnonzero(has_no_cache & (batch.query_lens > MAX_PREFILL_LEN)).tolist()
    bounds = sorted({num_decodes, len(batch), *long, *(row + 1 for row in long)})
    for start, stop in pairwise(bounds):
        for part in _within_request_limit(batch.take(slice(start, stop))):
            if start in long:
                yield Phase.LONG_PREFILL_NO_CACHE, part
            elif np.array_equal(part.query_lens, part.context_lens):
                yield Phase.PREFILL_NO_CACHE, part
            else:
                yield Phase.CHUNKED, part


def _within_request_limit(batch: Batch) -> list[Batch]:
    if len(batch) <= MAX_REQUESTS:
        return [batch]
    firsts = range(0, len(batch), MAX_REQUESTS)
    return [batch.take(slice(first, first + MAX_REQUESTS)) for first in firsts]
