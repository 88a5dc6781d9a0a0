"""Binds the kernels of attention over full K and V, and runs a step's tokens through them."""

import copy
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
from ascend_overlay.devices.native.quantized import to_int8
from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.ops import attention as ops
from ascend_overlay.devices.ops.cache import BLOCKS, WRITE_CACHE
from ascend_overlay.devices.shapes import AttentionShape
from ascend_overlay.kv_cache.allocation import allocate_layer
from ascend_overlay.runner.attention.phases import Phase, prepare_parts


class Decode(NamedTuple):
    """Holds a layer's kernel for one token a row, which is the one that a graph runs."""

    kernel: AttentionKernel
    window: int | None  # that it applies
    max_context_len: int | None

    def takes(self, batch: Batch) -> bool:
        return not self.max_context_len or batch.context_lens.max() <= self.max_context_len


class PagedKernels:
    """Holds the kernels of one causal attention layer."""

    def __init__(self, resolver: Resolver, shape: AttentionShape, int8_cache: bool = False) -> None:
        self.device = resolver.device
        self.shape = shape
        self.int8_cache = int8_cache
        self.key = shape, int8_cache
        self.blocks = resolver.resolve(BLOCKS, shape.page)
        self.decode = self._bind_int8(resolver) if int8_cache else self._bind_float(resolver)

    def _bind_float(self, resolver: Resolver) -> Decode:
        shape, full = self.shape, self.shape._replace(window=None)
        self.write_cache = resolver.resolve(WRITE_CACHE, shape.page)
        self.by_phase = {
            Phase.DECODE: resolver.resolve(ops.DECODE, full),
            Phase.PREFILL_NO_CACHE: resolver.resolve(ops.PREFILL, full),
            Phase.CHUNKED: resolver.resolve(ops.CHUNKED_PREFILL, full),
        }
        long = ops.LONG_PREFILL if self.device.uses(ops.LONG_PREFILL, full) else ops.CHUNKED_PREFILL
        self.by_phase[Phase.LONG_PREFILL_NO_CACHE] = resolver.resolve(long, full)
        if shape.window:
            self._windowed = resolver.resolve(ops.WINDOWED, shape)
            if self.device.uses(ops.WINDOWED_DECODE, shape):
                kernel = resolver.resolve(ops.WINDOWED_DECODE, shape)
                if not isinstance(kernel, NativeAttention):
                    return Decode(kernel, shape.window, max_context_len=None)
        return Decode(self.by_phase[Phase.DECODE], window=None, max_context_len=shape.window)

    def _bind_int8(self, resolver: Resolver) -> Decode:
        shape = self.shape
        self._int8 = kernel = resolver.resolve(ops.INT8_ATTENTION, shape._replace(window=None))
        if self.device.uses(ops.INT8_DECODE, shape):
            kernel = resolver.resolve(ops.INT8_DECODE, shape)
        return Decode(kernel, shape.window, None if shape.window else ops.MAX_INT8_DECODE_LEN)

    def prepare(self, phase: Phase, part: Batch) -> Attend:
        """Choose the kernel for one part of a step, and let it prepare."""
        window = self.shape.window
        if phase is Phase.DECODE and self.decode.takes(part):
            return self.decode.kernel(replace(part, window=self.decode.window))
        if self.int8_cache:  # also for a new prompt, so that a prefix hit changes nothing
            return self._int8(replace(part, window=window))
        if window and part.context_lens.max() > window:
            return self._windowed(replace(part, window=window))
        return self.by_phase[phase](part)

    def write(self, inputs: AttentionInputs, slots: Tensor) -> None:
        """Write each token's key and value to its slot."""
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
        )
        slots = np.arange(batch.num_tokens) % batch.block_size
        metadata = AttentionMetadata(self.device, batch, slots)
        if shape.window:  # other kernels serve the contexts that fit in it
            unwindowed = copy.copy(self)
            unwindowed.shape = shape._replace(window=None)
            unwindowed.key = unwindowed.shape, self.int8_cache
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
        self._parts: dict[object, list[tuple[slice, Attend]]] = {}

    def run(self, kernels: PagedKernels, inputs: AttentionInputs) -> None:
        """Write one layer's new tokens to its cache, and attend."""
        if kernels.key not in self._parts:
            self._parts[kernels.key] = prepare_parts(
                self.batch, kernels.prepare, self._decode_query_len
            )
        kernels.write(inputs, self._device_slots)
        _attend(self._parts[kernels.key], inputs)

    @cached_property
    def _device_slots(self) -> Tensor:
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
