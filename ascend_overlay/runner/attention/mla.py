"""One step of MLA over its compressed cache."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch, PackedBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import (
    Attend,
    AttendMLA,
    AttentionInputs,
    MLAInputs,
    QuantParams,
    Select,
)
from ascend_overlay.devices.native.quantized import to_int8
from ascend_overlay.runner.attention.paged_metadata import Phase, in_parts


class MLATokens(NamedTuple):
    query: Tensor  # [T, H, D], without the rotated part
    query_rope: Tensor
    latent: Tensor  # [T, rank]
    key_rope: Tensor  # [T, 1, rope size]
    selected: Tensor | None

    def take(self, tokens: slice) -> "MLATokens":
        query, query_rope, latent, key_rope = (tensor[tokens] for tensor in self[:4])
        selected = None if self.selected is None else self.selected[tokens]
        return MLATokens(query, query_rope, latent, key_rope, selected)


class MLAWeights(NamedTuple):
    key_up: Tensor  # [H, D, rank]
    value_up: Tensor  # [H, rank, value size]
    cache: Sequence[Tensor]
    scale: float
    latent_range: QuantParams | None = None


_Part = Callable[[MLATokens, MLAWeights], Tensor]


class MLAMetadata:
    """Serves an attention layer or an indexer, and prepares only what is asked of it."""

    def __init__(self, device: Device, batch: Batch, slots: np.ndarray) -> None:
        self._device, self._batch = device, batch
        self._slots = device.upload(slots, torch.int64)

    def attend(self, tokens: MLATokens, layer: MLAWeights) -> Tensor:
        if layer.latent_range:
            latent, parts = to_int8(tokens.latent, *layer.latent_range), self._int8
        else:
            latent, parts = tokens.latent, self._dense if tokens.selected is None else self._sparse
        for blocks, rows in zip(layer.cache, (latent, tokens.key_rope), strict=True):
            self._device.write_slots(blocks, self._slots, rows.flatten(1))
        return _joined([attend(tokens.take(rows), layer) for rows, attend in parts])

    def select(self, query: Tensor, weights: Tensor, key: Tensor, keys: Tensor) -> Tensor:
        self._device.write_slots(keys, self._slots, key)
        return _joined([pick(query[rows], weights[rows], keys) for rows, pick in self._selectors])

    @cached_property
    def _dense(self) -> list[tuple[slice, _Part]]:
        kernels = self._device.kernels

        def prepare(phase: Phase, part: Batch) -> _Part:
            if phase is Phase.PREFILL_NO_CACHE:
                packed = PackedBatch.of(part.query_lens, causal=True)
                return partial(_expanded, kernels.expanded_prefill(packed))
            kernel = kernels.latent_decode if phase is Phase.DECODE else kernels.latent_prefill
            return partial(_absorbed, kernel(part))

        return in_parts(self._batch, prepare)

    @cached_property
    def _sparse(self) -> list[tuple[slice, _Part]]:
        kernel = self._device.kernels.sparse_attention
        return in_parts(self._batch, lambda _, part: partial(_absorbed, kernel(part)))

    @cached_property
    def _int8(self) -> list[tuple[slice, _Part]]:
        kernel = self._device.kernels.int8_latent_attention
        return in_parts(self._batch, lambda _, part: partial(_absorbed, kernel(part)))

    @cached_property
    def _selectors(self) -> list[tuple[slice, Select]]:
        return in_parts(self._batch, lambda _, part: self._device.kernels.select_tokens(part))


def _absorbed(attend: AttendMLA, tokens: MLATokens, layer: MLAWeights) -> Tensor:
    """The query goes down to the latents, so the context is never expanded."""
    query = _by_head(tokens.query, layer.key_up)
    mixed = attend(
        MLAInputs(
            query, tokens.query_rope, layer.cache, layer.scale, tokens.selected, layer.latent_range
        )
    )
    return _by_head(mixed, layer.value_up)


def _expanded(attend: Attend, tokens: MLATokens, layer: MLAWeights) -> Tensor:
    """With no context but the new tokens, full K and V take fewer products."""
    query = torch.cat((tokens.query, tokens.query_rope), -1)
    latents = tokens.latent[:, None].expand(-1, query.shape[1], -1)
    rotated = tokens.key_rope.expand_as(tokens.query_rope)
    key = torch.cat((_by_head(latents, layer.key_up.mT), rotated), -1)
    size = layer.value_up.shape[2]
    value = functional.pad(_by_head(latents, layer.value_up), (0, query.shape[2] - size))
    out = torch.empty_like(query)
    attend(AttentionInputs(query, key, value, out, (), layer.scale))
    return out[..., :size]


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(x.transpose(0, 1), weight).transpose(0, 1)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
