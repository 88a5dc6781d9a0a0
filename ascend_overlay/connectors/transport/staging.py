"""Staging buffers, the only memory that Mooncake sees. So a late write cannot harm the cache."""

import mmap
import queue
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.errors import OverlayError

_DEVICE_ALIGNMENT = 2 * 2**20  # of memory that the Ascend transport registers
_RECENTLY_RETIRED = 64
_MAX_RETIRED_BYTES = 256 * 2**20  # of pinned slots, whose pages cannot be given back and kept

Pin = Callable[[int], Tensor | None]  # allocates so many pinned bytes, where there is a card


@dataclass
class Slot:
    buffer: Tensor  # uint8
    mapping: mmap.mmap | None  # of pageable memory

    @property
    def address(self) -> int:
        return self.buffer.data_ptr()


class Staging:
    """A fixed number of slots that are registered with Mooncake."""

    def __init__(
        self,
        slots: int,
        slot_bytes: int,
        register: Callable[[int, int], int],
        unregister: Callable[[int], int],
        device: torch.device | None = None,
        pin: Pin | None = None,
    ) -> None:
        """Allocate the slots on `device` if it is given. On the host, pin them if possible."""
        self.slot_bytes = slot_bytes
        self.is_unusable = False
        self._register, self._unregister, self._device = register, unregister, device
        self._pin, self._retired_pinned_bytes = pin, 0
        self._free: queue.LifoQueue[Slot] = queue.LifoQueue()  # the last used is the warmest
        self._retired: list[Tensor] = []
        self._draining: deque[mmap.mmap] = deque(maxlen=_RECENTLY_RETIRED)
        for _ in range(slots):
            self._free.put(self._allocate())

    @contextmanager
    def slot(self) -> Iterator[Slot]:
        """Yield a free slot, waiting for one if need be."""
        slot = self._free.get()
        try:
            if self.is_unusable:
                raise TransferError("an earlier transfer into device memory failed")
            yield slot
        finally:
            self._free.put(slot)

    @contextmanager
    def receiving(self, slot: Slot) -> Iterator[None]:
        """Guard a network write into `slot`. On failure, replace its memory: bytes may yet come."""
        try:
            yield
        except BaseException:
            self._retire(slot)
            raise

    def _retire(self, slot: Slot) -> None:
        if not slot.buffer.is_cpu:  # a card's memory cannot be given back and kept
            self.is_unusable = True
            return
        # Its addresses stay ours for good. Unless they are pinned, its pages go back to the system.
        self._unregister(slot.address)
        self._retired.append(slot.buffer)
        if slot.mapping is None:
            self._retired_pinned_bytes += self.slot_bytes
        else:
            self._draining.append(slot.mapping)
        for mapping in list(self._draining):
            mapping.madvise(mmap.MADV_DONTNEED)
        try:
            fresh = self._allocate()
        except (OSError, OverlayError):
            self.is_unusable = True
            raise
        slot.buffer, slot.mapping = fresh.buffer, fresh.mapping

    def _allocate(self) -> Slot:
        size = self.slot_bytes
        if pinned := self._allocate_pinned():
            return pinned
        with torch.inference_mode(False):
            if self._device is None:
                mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                slot = Slot(torch.frombuffer(mapping, dtype=torch.uint8), mapping)
            else:
                room = torch.empty(size + _DEVICE_ALIGNMENT, dtype=torch.uint8, device=self._device)
                slot = Slot(room.narrow(0, -room.data_ptr() % _DEVICE_ALIGNMENT, size), None)
        if code := self._register(slot.address, size):
            raise OverlayError(
                f"Mooncake cannot register {size:,} bytes of staging memory (error {code}). With "
                "RDMA, raise `ulimit -l`."
            )
        return slot

    def _allocate_pinned(self) -> Slot | None:
        """Return None where pageable memory must serve, which only slows the card's copies."""
        if self._pin is None or self._retired_pinned_bytes >= _MAX_RETIRED_BYTES:
            return None
        with suppress(RuntimeError), torch.inference_mode(False):  # the driver has no more
            buffer = self._pin(self.slot_bytes)
            if buffer is not None and not self._register(buffer.data_ptr(), self.slot_bytes):
                return Slot(buffer, None)
        return None
