"""One step's attention: which kernel serves which tokens."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from enum import Enum, auto
from functools import cached_property, partial
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch

from ascend_overlay.devices.batch import Batch, PackedBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import MAX_PREFILL_LEN, MAX_REQUESTS, Attend, AttentionInputs
from ascend_overlay.devices.native.quantized import to_int8

T = TypeVar("T")


class Phase(Enum):
    DECODE = auto()  # one token a request
    PREFILL_NO_CACHE = auto()  # nothing cached, and no request above MAX_PREFILL_LEN
    LONG_PREFILL_NO_CACHE = auto()  # nothing cached, and one request above that
    CHUNKED = auto()


def count_decodes(query_lens: np.ndarray) -> int:
    """vLLM puts the requests with one token first."""
    longer = np.flatnonzero(query_lens > 1)
    return int(longer[0]) if len(longer) else len(query_lens)


def in_parts(batch: Batch, prepare: Callable[[Phase, Batch], T]) -> list[tuple[slice, T]]:
    """Each part's tokens, and what `prepare` makes of it."""
    parts, start = [], 0
    for phase, part in _divide(batch):
        parts.append((slice(start, start + part.num_tokens), prepare(phase, part)))
        start += part.num_tokens
    return parts


def _divide(batch: Batch) -> Iterator[tuple[Phase, Batch]]:
    decodes = count_decodes(batch.query_lens)
    is_fresh = batch.query_lens == batch.context_lens
    long = np.flatnonzero(is_fresh & (batch.query_lens > MAX_PREFILL_LEN)).tolist()
    bounds = sorted({0, decodes, len(batch), *long, *(row + 1 for row in long)})
    for start, stop in pairwise(bounds):
        for first in range(start, stop, MAX_REQUESTS):
            part = batch.take(slice(first, min(first + MAX_REQUESTS, stop)))
            if first < decodes:
                yield Phase.DECODE, part
            elif first in long:
                yield Phase.LONG_PREFILL_NO_CACHE, part
            elif np.array_equal(part.query_lens, part.context_lens):
                yield Phase.PREFILL_NO_CACHE, part
            else:
                yield Phase.CHUNKED, part


class AttentionMetadata:
    """Built once a step from the host's numbers, then run by every layer of a cache group."""

    def __init__(self, device: Device, batch: Batch, slots: np.ndarray) -> None:
        self._device, self._kernels = device, device.kernels
        self.batch, self.slots = batch, slots
        # One group may have layers with and without a window, or an int8 cache.
        self._parts: dict[tuple[int | None, bool], list[tuple[slice, Attend]]] = {}

    def run(self, inputs: AttentionInputs, window: int | None = None) -> None:
        if (kind := (window, bool(inputs.ranges))) not in self._parts:
            prepare = partial(self._prepare, kind[1])
            self._parts[kind] = in_parts(replace(self.batch, window=window), prepare)
        if inputs.ranges:
            pairs = zip((inputs.key, inputs.value), inputs.ranges, strict=True)
            key, value = (to_int8(rows.flatten(1), *steps) for rows, steps in pairs)
            self._device.write_cache_natively(key, value, inputs.cache, self._slots)
        else:
            self._kernels.write_cache(inputs.key, inputs.value, inputs.cache, self._slots)
        _attend(self._parts[kind], inputs)

    @cached_property
    def _slots(self) -> torch.Tensor:
        return self._device.upload(self.slots, torch.int32)

    def _prepare(self, is_int8: bool, phase: Phase, part: Batch) -> Attend:
        if is_int8:  # also for a fresh prompt, so that a prefix hit changes nothing
            return self._kernels.int8_attention(part)
        if part.window and part.context_lens.max() > part.window:
            return self._kernels.windowed(part)
        kernel = {
            Phase.DECODE: self._kernels.decode,
            Phase.PREFILL_NO_CACHE: self._kernels.prefill,
            Phase.LONG_PREFILL_NO_CACHE: self._kernels.long_prefill
            or self._kernels.chunked_prefill,
            Phase.CHUNKED: self._kernels.chunked_prefill,
        }[phase]
        return kernel(replace(part, window=None))


class EncoderMetadata:
    """Attention in both directions, within each of some sequences that lie end to end."""

    def __init__(self, device: Device, lengths: np.ndarray) -> None:
        def prepare(phase: Phase, part: Batch) -> Attend:
            return device.kernels.bidirectional(PackedBatch.of(part.query_lens, causal=False))

        self._parts = in_parts(PackedBatch.of(lengths, causal=False), prepare)

    def run(self, inputs: AttentionInputs) -> None:
        _attend(self._parts, inputs)


def _attend(parts: list[tuple[slice, Attend]], inputs: AttentionInputs) -> None:
    for tokens, attend in parts:
        attend(inputs if len(parts) == 1 else inputs.take(tokens))
