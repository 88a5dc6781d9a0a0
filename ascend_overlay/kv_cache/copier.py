"""Copies scattered blocks into a flat buffer and back. Any thread may call it."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.kv_cache.allocation import LayerCache
from ascend_overlay.kv_cache.block_layout import BlockBytes


class Span(NamedTuple):
    """Names the same bytes of each row of some blocks, and their place in a buffer."""

    tensor: BlockBytes
    ids: Sequence[int]
    column: int
    width: int
    buffer: Tensor  # uint8 [blocks, rows * width], on the host or the device


class BlockCopier:
    """Copies parts of one worker's blocks to and from a connector's buffers."""

    def __init__(self, device: Device, caches: Mapping[str, LayerCache]) -> None:
        self._device = device
        self._caches = caches
        self._rewriting = threading.Lock()
        # numpy copies on the calling thread, where torch would start a team of threads for each.
        self._arrays = {
            (layer, part): blocks.flatten(1).view(torch.uint8).numpy()
            for layer, cache in caches.items()
            for part, blocks in enumerate(cache)
            if blocks.is_cpu
        }

    def gather(self, spans: Iterable[Span]) -> None:
        """Fill the buffers with what the work queued so far has written, and wait for that."""
        with self._on_device():
            for span in spans:
                (self._gather_on_host if self._arrays else self._gather_on_device)(span)

    def scatter(self, spans: Iterable[Span]) -> None:
        """Write the buffers to their blocks, and wait until they may be used again."""
        with self._on_device():
            for span in spans:
                (self._scatter_on_host if self._arrays else self._scatter_on_device)(span)

    def zero(self, tensor: BlockBytes, ids: Sequence[int]) -> None:
        cache = self._caches[tensor.layer]
        cache.block_kernel.zero(cache[tensor.part], ids)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        self._device.enter_thread()
        with torch.inference_mode():
            try:
                yield
            finally:
                self._device.wait_for_queued_work()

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
        wanted = _columns(data, span)
        span.buffer.view(data.dtype).unflatten(1, wanted.shape[1:]).copy_(wanted, non_blocking=True)

    def _scatter_on_device(self, span: Span) -> None:
        cache = self._caches[span.tensor.layer]
        kernel = cache.block_kernel
        blocks = cache[span.tensor.part]
        new = span.buffer.view(blocks.dtype).contiguous().to(blocks.device)
        if span.width == span.tensor.width:
            kernel.write(blocks, span.ids, new.unflatten(1, blocks.shape[1:]))
            return
        with self._rewriting:  # another thread may bring other heads of the same blocks
            data = kernel.read(blocks, span.ids)
            _columns(data, span).copy_(new.unflatten(1, (span.tensor.rows, -1)))
            kernel.write(blocks, span.ids, data)


def _columns(data: Tensor, span: Span) -> Tensor:
    rows = data.view(len(data), span.tensor.rows, -1)
    return rows.narrow(2, span.column // data.itemsize, span.width // data.itemsize)
