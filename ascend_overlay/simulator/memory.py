"""Simulates device memory with real `npu` tensors whose storage points into host memory.

There is no tensor subclass, so views, parameters and inference mode behave as on any device. Each
device storage carries its Allocation as an attribute, which torch keeps for as long as the storage
lives.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ascend_overlay.math_utils import round_up
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.hazards import History
from ascend_overlay.simulator.refusals import Refusal
from ascend_overlay.simulator.timeline import THREAD

CPU = torch.device("cpu")
NPU = torch.device("npu", 0)
# Kernels that only change a tensor's metadata work on any device, so the CPU's are used.
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

SERIALS = itertools.count()  # tell allocations apart, and which came first

_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_storage_at: Callable[..., Any] = torch._C._construct_storage_from_data_pointer


@dataclass(frozen=True)
class NzLayout:
    """Records the shape and dtype with which a storage became FRACTAL_NZ.

    The simulator keeps the values in their logical order.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """Return the size, with the last two dimensions padded to tiles of 16 rows by 32 bytes."""
        *batch, rows, columns = self.shape
        return math.prod(batch) * round_up(rows, 16) * round_up(columns * self.dtype.itemsize, 32)


class Allocation:
    """Owns the host memory behind one device storage, and counts it as used on the card."""

    __slots__ = ("__weakref__", "history", "host", "nbytes", "nz", "serial")

    def __init__(
        self, owner: torch.UntypedStorage, nz: NzLayout | None, *, part_of: History | None = None
    ) -> None:
        """Take over `owner`. With `part_of`, another allocation counts and frees the memory."""
        self.nbytes, self.serial = 0, next(SERIALS)
        self.history = part_of or History(None if CARD.is_capturing else THREAD.queue)
        # A storage made from a pointer cannot grow, so no CPU kernel can move the memory away
        # from under the device's views of it.
        self.host = _storage_at(owner.data_ptr(), CPU, nbytes := owner.nbytes())
        self.host.owner, self.host.history = owner, self.history
        self.nz = nz
        if part_of is None:
            charge(nbytes := nz.nbytes if nz else nbytes)
            self.nbytes = nbytes
            if nbytes > TALLY.largest_allocation:
                TALLY.largest_allocation = nbytes

    def __del__(self) -> None:
        CARD.allocated -= self.nbytes
        if self.nbytes and self.history.is_shared:
            self.history.release()

    def device_storage(self) -> torch.UntypedStorage:
        """Return a device storage over the memory, which keeps this allocation alive."""
        storage = _storage_at(self.host.data_ptr(), NPU, self.host.nbytes())
        storage.allocation, storage.history = self, self.history
        return storage


def charge(nbytes: int) -> None:
    """Count `nbytes` as allocated, or raise OutOfMemoryError."""
    require_room(nbytes)
    CARD.allocated += nbytes
    if CARD.allocated > CARD.peak:
        CARD.peak = CARD.allocated
    if CARD.allocated > TALLY.peak_memory:
        TALLY.peak_memory = CARD.allocated


def require_room(nbytes: int) -> None:
    CARD.start()
    if nbytes > CARD.free and not CARD.may_overfill:
        raise torch.OutOfMemoryError(
            f"NPU out of memory. Tried to allocate {nbytes:,} bytes, with {CARD.free:,} of "
            f"{CARD.settings.memory_bytes:,} free. ASCEND_OVERLAY_SIM_MEMORY_GIB sets the size of "
            "the simulated card."
        )


def require_dtype(dtype: torch.dtype) -> None:
    if dtype is torch.bfloat16 and not CARD.chip.has_bfloat16:
        raise Refusal(f"the {CARD.chip.device_name} has no bfloat16; use float16")


def require_this_card(device: torch.device | None) -> None:
    """Reject a device index other than this process's card.

    Every tensor reports index 0, whichever card it is on, so that index always passes.
    """
    if device is not None and device.index not in (None, 0, CARD.index):
        raise Refusal(f"this process uses npu:{CARD.index}, and no {device}")


def on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and not tensor.is_meta


def allocation_of(tensor: torch.Tensor) -> Allocation:
    return allocation_behind(tensor.untyped_storage())


def allocation_behind(storage: torch.UntypedStorage) -> Allocation:
    """Return the Allocation of a device storage."""
    try:
        return storage.allocation  # type: ignore[attr-defined]
    except AttributeError:
        # Made from a device address, as torch does to pickle a tensor: another storage counts it.
        return Allocation(storage, None, part_of=History(None))


def host_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Return a host tensor over the same memory as a device tensor. Nothing is counted."""
    alias = _empty(tensor.dtype).new()
    if tensor.is_conj() or tensor.is_neg():
        torch._C._set_conj(alias, tensor.is_conj())
        torch._C._set_neg(alias, tensor.is_neg())
    storage = allocation_behind(tensor.untyped_storage()).host
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


@functools.cache
def _empty(dtype: torch.dtype) -> torch.Tensor:
    """Return a host tensor whose `new()` is twice as quick as `torch.empty`."""
    return torch.empty(0, dtype=dtype, device=CPU)


def device_storage(owner: torch.UntypedStorage, nz: NzLayout | None = None) -> torch.UntypedStorage:
    """Return a device storage over the host storage `owner`, and count it as allocated."""
    return Allocation(owner, nz).device_storage()


def point_at(tensor: torch.Tensor, storage: torch.UntypedStorage, like: torch.Tensor) -> None:
    """Make a device tensor the view of `storage` that `like` is of its own."""
    offset = like.storage_offset()
    _set_storage(CPU_KERNEL, tensor, storage, offset, like.shape, like.stride())


def adopt(host: torch.Tensor, nz: NzLayout | None = None) -> torch.Tensor:
    """Turn a host tensor that nobody else holds into a device tensor, with no copy."""
    require_dtype(host.dtype)
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    point_at(tensor, Allocation(host.untyped_storage(), nz).device_storage(), host)
    return tensor


def view_of(allocation: Allocation, dtype: torch.dtype, *geometry: Any) -> torch.Tensor:
    """Return a device tensor over an allocation. `geometry` is its offset, shape and strides."""
    tensor = torch._C._acc.create_empty_tensor((0,), dtype)
    _set_storage(CPU_KERNEL, tensor, allocation.device_storage(), *geometry)
    return tensor


def poison(host: torch.Tensor) -> torch.Tensor:
    """Fill fresh memory with a value that shows if it is read: NaN, or an index out of range."""
    if not CARD.has_values:  # a shortcut may leave it unwritten
        return host.zero_()
    if host.dtype.is_floating_point or host.dtype.is_complex:
        return host.fill_(math.nan)
    return host.fill_(True if host.dtype is torch.bool else torch.iinfo(host.dtype).max)
