"""Binds the kernels of MLA and of its indexer, and runs a step's tokens through them."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import Batch, PackedBatch, UploadedBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Attend, AttentionInputs, Pair, QuantParams
from ascend_overlay.devices.mla import (
    Angles,
    AttendMLA,
    Destination,
    MLAInputs,
    Norm,
    Prefill,
    Select,
    UpProjections,
)
from ascend_overlay.devices.mla_cache import CacheOrder, Slots
from ascend_overlay.devices.native import mla_preprocess as native
from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.ops import mla as ops
from ascend_overlay.devices.ops.attention import EXPANDED_PREFILL
from ascend_overlay.devices.ops.cache import BLOCKS
from ascend_overlay.devices.ops.mla_preprocess import MLA_BY_HEAD, MLA_ROTATE, MLA_WRITE
from ascend_overlay.devices.shapes import IndexerShape, MLAShape
from ascend_overlay.kv_cache.allocation import allocate_layer
from ascend_overlay.math_utils import cdiv
from ascend_overlay.runner.attention.phases import Phase, prepare_parts

T = TypeVar("T")

PIECE_LEN = 8192  # tokens of context that a prefill expands to K and V at a time; whole blocks


class MLATokens(NamedTuple):
    """Holds what one layer has computed for a step's tokens, whose keys are cached."""

    query: Tensor  # [T, H, D], without the rotated part
    query_rope: Tensor
    keys: Pair | None  # the latents and the rotated parts; None if `query` is absorbed already
    selected: Tensor | None = None

    def take(self, tokens: slice) -> "MLATokens":
        return MLATokens(
            query=self.query[tokens],
            query_rope=self.query_rope[tokens],
            keys=self.keys and (self.keys[0][tokens], self.keys[1][tokens]),
            selected=None if self.selected is None else self.selected[tokens],
        )


class MLAWeights(NamedTuple):
    """Holds what one layer keeps from step to step."""

    up: UpProjections
    cache: Sequence[Tensor]  # as `CacheOrder.view` gives it
    scale: float
    latent_scale: QuantParams | None = None

    def inputs(self, query: Tensor, tokens: MLATokens) -> MLAInputs:
        return MLAInputs(
            query, tokens.query_rope, self.cache, self.scale, tokens.selected, self.latent_scale
        )


_AttendPart = Callable[[MLATokens, MLAWeights], Tensor]


class MLAKernels:
    """Holds the kernels of one MLA layer."""

    def __init__(self, resolver: Resolver, shape: MLAShape) -> None:
        self.device = resolver.device
        self.key = self.shape = shape
        self.order = CacheOrder.of(self.device, shape)
        floats = shape._replace(int8_cache=False)
        self.blocks = self.order.converting(resolver.resolve(BLOCKS, floats.pages[0]))
        self.rotate = resolver.resolve(MLA_ROTATE, floats)
        self._by_head = resolver.resolve(MLA_BY_HEAD, floats)
        if shape.int8_cache:
            self._decode = resolver.resolve(ops.INT8_MLA_DECODE, shape)
        else:
            self.write = resolver.resolve(MLA_WRITE, shape)
            self._decode = resolver.resolve(
                ops.SPARSE_MLA if shape.top_k else ops.MLA_DECODE, shape
            )
        if shape.top_k:
            op = ops.INT8_MLA if shape.int8_cache else ops.SPARSE_MLA
            self._sparse = resolver.resolve(op, shape)
        else:
            self._prefill = resolver.resolve(ops.MLA_PREFILL, shape)
            if not shape.int8_cache:
                self._expanded = resolver.resolve(EXPANDED_PREFILL, shape.expanded)

    def prepare(self, phase: Phase, part: Batch) -> _AttendPart:
        """Choose the kernel for one part of a step, and let it prepare."""
        if phase is Phase.DECODE:
            return partial(self._absorbed, self._decode(part))
        if self.shape.top_k:
            return partial(self._absorbed, self._sparse(part))
        # int8 latents are read from the cache for a new prompt too, so a hit changes nothing.
        if phase is Phase.PREFILL_NO_CACHE and not self.shape.int8_cache:
            return partial(_expanded, self._expanded(PackedBatch.of(part.query_lens, causal=True)))
        return partial(_over_cache, self._prefill(part, PIECE_LEN))

    def _absorbed(self, attend: AttendMLA, tokens: MLATokens, weights: MLAWeights) -> Tensor:
        """Project the query down to the latents, so that the context is never expanded."""
        query = self._by_head(tokens.query, weights.up.key) if tokens.keys else tokens.query
        return self._by_head(attend(weights.inputs(query, tokens)), weights.up.value)

    def profile(self, batch: Batch) -> None:
        shape, num_tokens = self.shape, batch.num_tokens
        zeros = partial(torch.zeros, dtype=shape.dtype, device=self.device.torch_device)
        step, num_blocks = _profiled_step(self.device, batch)
        cache = self.order.view(allocate_layer(self.device, shape.pages, num_blocks))
        to = Destination(cache, step.slots, Angles(*zeros(2, num_tokens, shape.rope_size)))
        kv = zeros(num_tokens, shape.rank + shape.rope_size)
        latent_scale = selected = None
        if shape.int8_cache:
            latent_scale = QuantParams(*zeros(2, 1, dtype=torch.float32) + 1)
            latent, key_rope = kv.split([shape.rank, shape.rope_size], -1)
            keys = native.write_normed(self.rotate, latent, key_rope, to, latent_scale)
        else:
            keys = self.write(kv, Norm(zeros(shape.rank), epsilon=1.0), to)
        if shape.top_k:
            selected = zeros(num_tokens, shape.top_k, dtype=torch.int32) - 1
            selected[:, 0] = 0
        heads = zeros(num_tokens, shape.num_heads, shape.nope_size + shape.rope_size)
        query, query_rope = heads.split([shape.nope_size, shape.rope_size], -1)
        tokens = MLATokens(query, self.rotate(query_rope, to.angles), keys, selected)
        up = UpProjections(
            key=zeros(shape.num_heads, shape.nope_size, shape.rank),
            value=zeros(shape.num_heads, shape.rank, shape.value_size),
        )
        step.attend(self, tokens, MLAWeights(up, cache, scale=1.0, latent_scale=latent_scale))


class IndexerKernels:
    """Holds the kernels of one layer's indexer."""

    def __init__(self, resolver: Resolver, shape: IndexerShape) -> None:
        self.device = resolver.device
        self.key = self.shape = shape
        self.blocks = resolver.resolve(BLOCKS, shape.page)
        self._select = resolver.resolve(ops.SELECT_TOKENS, shape)

    def prepare(self, phase: Phase, part: Batch) -> Select:
        return self._select(part)

    def profile(self, batch: Batch) -> None:
        shape, num_tokens = self.shape, batch.num_tokens
        zeros = partial(torch.zeros, dtype=shape.dtype, device=self.device.torch_device)
        step, num_blocks = _profiled_step(self.device, batch)
        (keys,) = allocate_layer(self.device, (shape.page,), num_blocks)
        step.select(
            self,
            query=zeros(num_tokens, shape.num_heads, shape.head_size),
            weights=zeros(num_tokens, shape.num_heads),
            key=zeros(num_tokens, shape.head_size),
            keys=keys,
        )


class MLAStep:
    """Holds one step's numbers, and what each distinct layer's kernels have prepared from them."""

    def __init__(self, batch: Batch, slots: Tensor, decode_query_len: int = 1) -> None:
        self.slots = Slots(slots.long(), batch.block_size)
        self._batch = batch
        self._decode_query_len = decode_query_len
        self._parts: dict[object, list] = {}

    @cached_property
    def only_decodes(self) -> bool:
        """Whether attention takes every query absorbed."""
        return bool((self._batch.query_lens <= self._decode_query_len).all())

    def attend(self, kernels: MLAKernels, tokens: MLATokens, weights: MLAWeights) -> Tensor:
        """Attend for one layer."""
        parts = self._prepared(kernels.key, kernels.prepare)
        if len(parts) == 1:
            return parts[0][1](tokens, weights)
        return torch.cat([attend(tokens.take(rows), weights) for rows, attend in parts])

    def select(
        self, kernels: IndexerKernels, query: Tensor, weights: Tensor, key: Tensor, keys: Tensor
    ) -> Tensor:
        """Write an indexer's new keys to its cache `keys`, and select what each token sees."""
        parts = self._prepared(kernels.key, kernels.prepare)
        self.slots.write(keys, key)
        found = [select(query[rows], weights[rows], keys) for rows, select in parts]
        return found[0] if len(found) == 1 else torch.cat(found)

    def _prepared(self, key: object, prepare: Callable[[Phase, Batch], T]) -> list[tuple[slice, T]]:
        if key not in self._parts:
            if isinstance(self._batch, UploadedBatch):  # dividing it would lose its tensors
                self._parts[key] = [(slice(None), prepare(Phase.DECODE, self._batch))]
            else:
                self._parts[key] = prepare_parts(self._batch, prepare, self._decode_query_len)
        return self._parts[key]


def _profiled_step(device: Device, batch: Batch) -> tuple[MLAStep, int]:
    """Return a step with a slot for each token, and the number of blocks that those fill."""
    slots = device.upload(np.arange(batch.num_tokens), torch.int64)
    return MLAStep(batch, slots), cdiv(batch.num_tokens, batch.block_size)


def _over_cache(prefill: Prefill, tokens: MLATokens, weights: MLAWeights) -> Tensor:
    return prefill(weights.inputs(tokens.query, tokens), weights.up)


def _expanded(attend: Attend, tokens: MLATokens, weights: MLAWeights) -> Tensor:
    """Expand the new tokens to full K and V, which takes fewer products if nothing is cached."""
    assert tokens.keys is not None
    (latent, key_rope), up = tokens.keys, weights.up
    query = torch.cat((tokens.query, tokens.query_rope), -1)
    latents = latent[:, None].expand(-1, query.shape[1], -1)
    key = torch.cat((native.by_head(latents, up.key.mT), key_rope.expand_as(tokens.query_rope)), -1)
    size = up.value.shape[2]
    value = functional.pad(native.by_head(latents, up.value), (0, query.shape[2] - size))
    out = torch.empty_like(query)
    attend(AttentionInputs(query, key, value, out, cache=(), scale=weights.scale))
    return out[..., :size]
