"""One step's attention: which kernel serves which tokens."""

from collections.abc import Iterator

import numpy as np
import torch

from ascend_overlay.devices.batch import Batch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import (
    MAX_PREFILL_LEN,
    MAX_REQUESTS,
    Attend,
    AttentionInputs,
    AttentionKernel,
    Kernels,
)


class AttentionStep:
    """Built once a step from the host's numbers, then run by every layer."""

    def __init__(self, device: Device, batch: Batch, slots: np.ndarray) -> None:
        self._write_cache = device.kernels.write_cache
        self._slots = device.upload(slots, torch.int32)
        self._parts: list[tuple[slice, Attend]] = []
        start = 0
        for kernel, part in _divide(device.kernels, batch):
            self._parts.append((slice(start, start + part.num_tokens), kernel(part)))
            start += part.num_tokens

    def run(self, inputs: AttentionInputs) -> None:
        self._write_cache(inputs.key, inputs.value, inputs.cache, self._slots)
        for tokens, attend in self._parts:
            attend(inputs if len(self._parts) == 1 else inputs.take(tokens))


def _divide(kernels: Kernels, batch: Batch) -> Iterator[tuple[AttentionKernel, Batch]]:
    # vLLM puts the requests with one token first.
    longer = np.flatnonzero(batch.query_lens > 1)
    decodes = int(longer[0]) if len(longer) else len(batch)
    for part in _in_parts(batch, 0, decodes):
        yield kernels.decode, part
    for part in _in_parts(batch, decodes, len(batch)):
        fresh = np.array_equal(part.query_lens, part.context_lens)
        short = part.query_lens.max() <= MAX_PREFILL_LEN
        yield kernels.prefill if fresh and short else kernels.chunked_prefill, part


def _in_parts(batch: Batch, start: int, stop: int) -> Iterator[Batch]:
    for first in range(start, stop, MAX_REQUESTS):
        yield batch.take(slice(first, min(first + MAX_REQUESTS, stop)))
