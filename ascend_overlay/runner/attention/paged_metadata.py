"""Binds the kernels of attention over full K and V, and runs a step's tokens through them."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.batch import Batch, PackedBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Attend, AttentionInputs, AttentionKernel, QuantParams
from ascend_overlay.devices.native.attention import NativeAttention
from ascend_overlay.devices.native.gathered_decode import GatheredDecode
from ascend_overlay.devices.native.quantized import to_int8
from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.ops import attention as ops
from ascend_overlay.devices.ops.cache import BLOCKS, WRITE_CACHE
from ascend_overlay.devices.shapes import AttentionShape
from ascend_overlay.kv_cache.allocation import allocate_layer
from ascend_overlay.runner.attention.phases import Phase, prepare_parts

# By a request's row in the batch, the first and last position of each of its images.
ImageRanges = Mapping[int, Sequence[tuple[int, int]]]

_MAX_IMAGE_LEN = 1120  # Gemma 4's largest, for the memory profile


class Decode(NamedTuple):
    """Holds a layer's kernel for one token a row, which is the one that a graph runs."""

    kernel: AttentionKernel
    window: int | None  # that it applies
    max_context_len: int | None

    def takes(self, batch: Batch) -> bool:
        return not self.max_context_len or batch.context_lens.max() <= self.max_context_len


class PagedKernels:
    """Holds the kernels of one causal attention layer."""

    def __init__(
        self,
        resolver: Resolver,
        shape: AttentionShape,
        int8_cache: bool = False,
        *,
        shares_cache: bool = False,
        has_images: bool = False,
    ) -> None:
        """A layer that `shares_cache` reads an earlier layer's K and V, and has none of its own.

        With `has_images`, the tokens of an image may attend to each other in both directions.
        """
        self.device = resolver.device
        self.shape = shape
        self.int8_cache = int8_cache
        self.shares_cache = shares_cache
        self.key = shape, int8_cache, shares_cache
        self.blocks = resolver.resolve(BLOCKS, shape.page)
        self._any_batch: AttentionKernel | None = None  # if one kernel serves all but decodes
        if int8_cache:
            self.decode = self._bind_int8(resolver)
        else:
            self.write_cache = resolver.resolve(WRITE_CACHE, shape.page)
            bind = self._bind_float if shape.has_plain_softmax else self._bind_other_softmax
            self.decode = bind(resolver)
        self.two_way: AttentionKernel | None = None
        if has_images:
            self.two_way = self._any_batch if int8_cache else resolver.resolve(ops.TWO_WAY, shape)

    def _bind_float(self, resolver: Resolver) -> Decode:
        shape, full = self.shape, self.shape._replace(window=None)
        # These two may read the step's own K and V, and not the cache.
        fresh, long = (
            op if self.device.uses(op, full) and not self.shares_cache else ops.CHUNKED_PREFILL
            for op in (ops.PREFILL, ops.LONG_PREFILL)
        )
        self.by_phase = {
            Phase.DECODE: resolver.resolve(ops.DECODE, full),
            Phase.PREFILL_NO_CACHE: resolver.resolve(fresh, full),
            Phase.CHUNKED: resolver.resolve(ops.CHUNKED_PREFILL, full),
            Phase.LONG_PREFILL_NO_CACHE: resolver.resolve(long, full),
        }
        if shape.window:
            self._windowed = resolver.resolve(ops.WINDOWED, shape)
            if self.device.uses(ops.WINDOWED_DECODE, shape):
                kernel = resolver.resolve(ops.WINDOWED_DECODE, shape)
                if not isinstance(kernel, NativeAttention):
                    return Decode(kernel, shape.window, max_context_len=None)
        return Decode(self.by_phase[Phase.DECODE], window=None, max_context_len=shape.window)

    def _bind_other_softmax(self, resolver: Resolver) -> Decode:
        shape = self.shape
        any_batch, decode = ops.SINK_ATTENTION, ops.SINK_DECODE
        if shape.soft_cap:
            any_batch, decode = ops.CAPPED_ATTENTION, ops.CAPPED_DECODE
        self._any_batch = kernel = resolver.resolve(any_batch, shape)
        if self.device.uses(decode, shape):
            kernel = resolver.resolve(decode, shape)
        limit = kernel.max_context_len if isinstance(kernel, GatheredDecode) else None
        return Decode(kernel, shape.window, limit)

    def _bind_int8(self, resolver: Resolver) -> Decode:
        shape = self.shape
        self._any_batch = kernel = resolver.resolve(ops.INT8_ATTENTION, shape._replace(window=None))
        if self.device.replays_graphs:  # which the resolver bars, if plain torch serves this one
            kernel = resolver.resolve(ops.INT8_DECODE, shape)
        return Decode(kernel, shape.window, None if shape.window else ops.MAX_INT8_DECODE_LEN)

    def prepare(self, phase: Phase, part: Batch) -> Attend:
        """Choose the kernel for one part of a step, and let it prepare."""
        window = self.shape.window
        if phase is Phase.DECODE and self.decode.takes(part):
            return self.decode.kernel(replace(part, window=self.decode.window))
        if self._any_batch:  # also for a new prompt, so that a hit in int8 changes nothing
            return self._any_batch(replace(part, window=window))
        if window and part.context_lens.max() > window:
            return self._windowed(replace(part, window=window))
        return self.by_phase[phase](part)

    def write(self, inputs: AttentionInputs, slots: Tensor) -> None:
        """Write each token's key and value to its slot."""
        if self.shares_cache:
            return
        if not self.int8_cache:
            self.write_cache(inputs.key, inputs.value, inputs.cache, slots)
            return
        pairs = zip((inputs.key, inputs.value), inputs.kv_scales, strict=True)
        key, value = (to_int8(rows.flatten(1), *scales) for rows, scales in pairs)
        self.device.write_cache_natively(self.blocks, key, value, inputs.cache, slots)

    def profile(self, batch: Batch) -> None:
        shape = self.shape
        zeros = partial(torch.zeros, device=self.device.torch_device)
        query = zeros(batch.num_tokens, shape.num_heads, shape.head_size, dtype=shape.dtype)
        key = zeros(batch.num_tokens, shape.num_kv_heads, shape.head_size, dtype=shape.dtype)
        page = shape.page._replace(dtype=torch.int8) if self.int8_cache else shape.page
        inputs = AttentionInputs(
            query=query,
            key=key,
            value=key,
            out=torch.empty_like(query),
            cache=allocate_layer(self.device, (page, page), num_blocks=1),
            scale=1.0,
            kv_scales=[QuantParams(zeros(1) + 1, zeros(1))] * 2 if self.int8_cache else (),
            sinks=zeros(shape.num_heads, dtype=shape.dtype) if shape.has_sinks else None,
        )
        slots = np.arange(batch.num_tokens) % batch.block_size
        metadata = AttentionMetadata(self.device, batch, slots)
        if self.two_way:
            end, length = int(batch.context_lens[0]), min(int(batch.query_lens[0]), _MAX_IMAGE_LEN)
            metadata.mm_prefix_range = {0: [(end - length, end - 1)]}
        if shape.window and not self._any_batch:  # other kernels serve the contexts that fit in it
            unwindowed = copy.copy(self)
            unwindowed.shape = shape._replace(window=None)
            unwindowed.key = unwindowed.shape, self.int8_cache, self.shares_cache
            unwindowed.two_way = None
            metadata.run(unwindowed, inputs)
        metadata.run(self, inputs)


class AttentionMetadata:
    """Holds one step's numbers, and what each distinct layer's kernels have prepared from them."""

    def __init__(
        self, device: Device, batch: Batch, slots: np.ndarray, decode_query_len: int = 1
    ) -> None:
        self.batch = batch
        self.slots = slots
        self._device = device
        self._decode_query_len = decode_query_len
        # Under vLLM's name, by which Gemma 4 clears it for its layers that have no window.
        self.mm_prefix_range: ImageRanges | None = None
        self._parts: dict[object, list[tuple[slice, Attend]]] = {}

    def run(self, kernels: PagedKernels, inputs: AttentionInputs) -> None:
        """Write one layer's new tokens to its cache, and attend."""
        if kernels.key not in self._parts:
            parts = prepare_parts(self.batch, kernels.prepare, self._decode_query_len)
            if kernels.two_way:  # these overwrite what causal attention gave an image's tokens
                for tokens, image in self._images():
                    image = replace(image, window=kernels.shape.window, causal=False)
                    parts.append((tokens, kernels.two_way(image)))
            self._parts[kernels.key] = parts
        kernels.write(inputs, self.device_slots)
        _attend(self._parts[kernels.key], inputs)

    def _images(self) -> Iterator[tuple[slice, Batch]]:
        """Yield the tokens of each image in this step, and a request whose context ends with it.

        A hit in the prefix cache may end within an image. A step never does.
        """
        batch, query_ends = self.batch, self.batch.query_lens.cumsum()
        for row, ranges in (self.mm_prefix_range or {}).items():
            context_len = int(batch.context_lens[row])
            for first, last in ranges:
                first = max(first, context_len - int(batch.query_lens[row]))
                if first >= min(last, context_len):  # a lone token sees no more than causally
                    continue
                assert last < context_len, "the scheduler has cut an image"
                stop, length = int(query_ends[row]) - (context_len - 1 - last), last + 1 - first
                table = batch.block_table[row : row + 1, : last // batch.block_size + 1]
                image = Batch(np.array([length]), np.array([last + 1]), table, batch.block_size)
                yield slice(stop - length, stop), image

    @cached_property
    def device_slots(self) -> Tensor:
        return self._device.upload(self.slots, torch.int32)


class EncoderMetadata:
    """Describes sequences that lie end to end, within each of which attention goes both ways."""

    def __init__(self, lengths: np.ndarray) -> None:
        self._batch = PackedBatch.of(lengths, causal=False)
        self._parts: dict[AttentionKernel, list[tuple[slice, Attend]]] = {}

    def run(self, kernel: AttentionKernel, inputs: AttentionInputs) -> None:
        """Attend for one layer, with its bidirectional kernel."""
        if kernel not in self._parts:
            self._parts[kernel] = prepare_parts(
                self._batch, lambda _, part: kernel(PackedBatch.of(part.query_lens, causal=False))
            )
        _attend(self._parts[kernel], inputs)


def _attend(parts: list[tuple[slice, Attend]], inputs: AttentionInputs) -> None:
    for tokens, attend in parts:
        attend(inputs if len(parts) == 1 else inputs.take(tokens))
