"""Implements the operators that change how a tensor views its storage and launch nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from ascend_overlay.simulator import memory
from ascend_overlay.simulator.refusals import Refusal, require

Kernel = Callable[..., Any]
aten = torch.ops.aten


def borrowed(op: OpOverload) -> Kernel:
    """Return a kernel that calls the CPU's, for an operator that touches only metadata."""
    redispatch = op._handle.redispatch_boxed

    def kernel(*args: Any, **kwargs: Any) -> Any:
        return redispatch(memory.CPU_KERNEL, *args, **kwargs)

    return kernel


def view_as_dtype(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    memory.require_dtype(dtype)
    _require_readable_as(tensor.untyped_storage(), dtype)
    return aten.view.dtype.redispatch(memory.CPU_KERNEL, tensor, dtype)


def set_source(op: OpOverload) -> Kernel:
    """Return the kernel of an overload of `Tensor.set_` that takes a storage or a tensor."""

    def kernel(tensor: torch.Tensor, source: Any, *geometry: Any) -> torch.Tensor:
        storage = source.untyped_storage() if isinstance(source, torch.Tensor) else source
        require(tensor.device == storage.device, "the tensor and its storage must share a device")
        _require_readable_as(storage, tensor.dtype)
        op.redispatch(memory.CPU_KERNEL, tensor, source, *geometry)
        return tensor

    return kernel


def set_nothing(tensor: torch.Tensor) -> torch.Tensor:
    """Implement `Tensor.set_()`, which gives the tensor an empty storage."""
    nothing = torch.empty(0, dtype=tensor.dtype, device=memory.CPU)
    memory.point_at(tensor, memory.device_storage(nothing.untyped_storage()), nothing)
    return tensor


def _require_readable_as(storage: torch.UntypedStorage, dtype: torch.dtype) -> None:
    layout = memory.allocation_behind(storage).nz
    if layout and layout.dtype != dtype:
        raise Refusal(f"an NZ storage of {layout.dtype} is tiled and cannot be viewed as {dtype}")


_SETTERS = (
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
)
KERNELS: dict[Any, Kernel] = {
    aten.view.dtype: view_as_dtype,
    aten.set_.default: set_nothing,
    **{op: set_source(op) for op in _SETTERS},
}
