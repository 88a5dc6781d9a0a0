"""Staging buffers, the only memory that Mooncake sees. So a late write cannot harm the cache."""

import mmap
import queue
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.errors import OverlayError

_DEVICE_ALIGNMENT = 2 * 2**20  # of memory that the Ascend transport registers
_RECENTLY_RETIRED = 64


@dataclass
class Slot:
    buffer: Tensor  # uint8
    mapping: mmap.mmap | None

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
    ) -> None:
        """Allocate the slots on the host, or on `device` if it is given."""
        self.slot_bytes = slot_bytes
        self.is_unusable = False
        self._register, self._unregister, self._device = register, unregister, device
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
        if slot.mapping is None:  # a card's memory cannot be given back and kept
            self.is_unusable = True
            return
        # Its addresses stay ours for good, and its pages go back to the system.
        self._unregister(slot.address)
        self._retired.append(slot.buffer)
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
