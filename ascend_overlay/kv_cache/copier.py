"""Copies scattered blocks into a flat buffer and back. Any thread may call it."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.interface import Device, Event
from ascend_overlay.devices.native.blocks import NATIVE_BLOCKS
from ascend_overlay.kv_cache.allocation import LayerCache, StateCache
from ascend_overlay.kv_cache.block_layout import BlockBytes


class Span(NamedTuple):
    """Names the same bytes of each row of some blocks, and their place in a buffer."""

    tensor: BlockBytes
    ids: Sequence[int]
    column: int
    width: int
    buffer: Tensor  # uint8 [blocks, rows * width], on the host or the device


class BlockCopier:
    """Copies parts of one worker's blocks to and from a connector's buffers.

    On a card the copies have their own stream, and are in no order with the model's work. So the
    caller first waits for an event from `record_model_event`.
    """

    def __init__(self, device: Device, caches: Mapping[str, LayerCache]) -> None:
        self._device = device
        self._rewriting = threading.Lock()
        self.use(caches)
        # Indexing a tiled cache writes all of it back, which could undo what the model writes.
        rewrites_caches = device.tiles_blocks and any(
            cache.block_kernel is NATIVE_BLOCKS and not isinstance(cache, StateCache)
            for cache in caches.values()
        )
        self._on_stream = nullcontext if rewrites_caches else device.new_stream()

    def use(self, caches: Mapping[str, LayerCache]) -> None:
        """Take other tensors of the same layout, or none in sleep. No copy may be under way."""
        self._caches = caches
        # numpy copies on the calling thread, where torch would start a team of threads for each.
        self._arrays = {
            (layer, part): blocks.flatten(1).view(torch.uint8).numpy()
            for layer, cache in caches.items()
            for part, blocks in enumerate(cache)
            if blocks.is_cpu
        }

    def record_model_event(self) -> Event | None:
        """Mark the work that the model's thread, the caller, has queued. The host queues none."""
        return None if self._device.is_host else self._device.record_event()

    def allocate_pinned(self, nbytes: int) -> Tensor | None:
        """Return a buffer on the host that the card can reach by itself, if there is a card."""
        if self._device.is_host:
            return None
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def gather(self, spans: Iterable[Span]) -> None:
        """Fill the buffers from their blocks, and wait for that."""
        with self._on_device():
            for span in spans:
                (self._gather_on_host if self._arrays else self._gather_on_device)(span)

    def scatter(self, spans: Iterable[Span]) -> None:
        """Write the buffers to their blocks, and wait until any stream may read those."""
        with self._on_device():
            for span in spans:
                (self._scatter_on_host if self._arrays else self._scatter_on_device)(span)

    def zero(self, tensor: BlockBytes, ids: Sequence[int]) -> None:
        cache = self._caches[tensor.layer]
        cache.block_kernel.zero(cache[tensor.part], ids)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        if self._device.is_host:
            yield
            return
        self._device.enter_thread()
        with torch.inference_mode(), self._on_stream():
            try:
                yield
            finally:
                self._device.record_event().synchronize()

    def _as_arrays(self, span: Span) -> tuple[np.ndarray, np.ndarray]:
        tensor = span.tensor
        blocks = self._arrays[tensor.layer, tensor.part].reshape(-1, tensor.rows, tensor.width)
        buffer = span.buffer.numpy().reshape(-1, tensor.rows, span.width)
        return blocks[:, :, span.column : span.column + span.width], buffer

    def _gather_on_host(self, span: Span) -> None:
        blocks, buffer = self._as_arrays(span)
        if blocks.flags.c_contiguous:  # else `take` would first copy the whole cache
            blocks.take(span.ids, 0, buffer, mode="clip")  # any other mode buffers
        else:
            buffer[...] = blocks[span.ids]

    def _scatter_on_host(self, span: Span) -> None:
        blocks, buffer = self._as_arrays(span)
        blocks[span.ids] = buffer

    def _gather_on_device(self, span: Span) -> None:
        cache = self._caches[span.tensor.layer]
        data = cache.block_kernel.read(cache[span.tensor.part], span.ids)
        _copy_rows(span.buffer.view(data.dtype), _columns(data, span).contiguous().flatten(1))

    def _scatter_on_device(self, span: Span) -> None:
        cache = self._caches[span.tensor.layer]
        kernel = cache.block_kernel
        blocks = cache[span.tensor.part]
        new = span.buffer.view(blocks.dtype)
        if new.is_cpu:
            new = _copy_rows(torch.empty(new.shape, dtype=new.dtype, device=blocks.device), new)
        if span.width == span.tensor.width:
            kernel.write(blocks, span.ids, new.unflatten(1, blocks.shape[1:]))
            return
        with self._rewriting:  # another thread may bring other heads of the same blocks
            data = kernel.read(blocks, span.ids)
            _columns(data, span).copy_(new.unflatten(1, (span.tensor.rows, -1)))
            kernel.write(blocks, span.ids, data)


def _copy_rows(target: Tensor, source: Tensor) -> Tensor:
    """Copy with no wait. torch_npu would take a buffer that has gaps through pageable memory."""
    if target.is_contiguous() and source.is_contiguous():
        return target.copy_(source, non_blocking=True)
    for target_row, source_row in zip(target, source, strict=True):
        target_row.copy_(source_row, non_blocking=True)
    return target


def _columns(data: Tensor, span: Span) -> Tensor:
    rows = data.view(len(data), span.tensor.rows, -1)
    return rows.narrow(2, span.column // data.itemsize, span.width // data.itemsize)
