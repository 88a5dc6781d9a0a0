"""Implements copies to the device, from it and within it."""

import warnings
from typing import Any

import torch

from ascend_overlay.simulator import formats, in_flight, memory
from ascend_overlay.simulator.arithmetic import saturate
from ascend_overlay.simulator.aten.views import Kernel
from ascend_overlay.simulator.counters import TALLY

aten = torch.ops.aten


def copy_from(
    source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False
) -> torch.Tensor:
    """Implement `Tensor.copy_`. A non-blocking copy to the host is only queued."""
    if target.is_cpu and non_blocking:
        in_flight.queue(target, _values(source))
    else:
        _follow_earlier_copies(source, target.is_cpu, non_blocking)
        _values(target).copy_(_values(source))
        _saturate_cast(source, target)
    _count(source, target, non_blocking)
    return target


def to_copy(source: torch.Tensor, *, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    """Implement `Tensor.to`, as torch's own needs pinned memory for a non-blocking copy."""
    device = options.get("device") or source.device
    dtype = options.get("dtype") or source.dtype
    if dtype is torch.float64 and source.device.type == device.type == "npu":
        # As torch_npu does.
        warnings.warn("the NPU has no float64, so the cast gives float32", stacklevel=1)
        dtype = torch.float32
    order = options.get("memory_format") or torch.preserve_format
    if source.is_meta or device.type != "npu":
        target = torch.empty_like(source, dtype=dtype, device=device, memory_format=order)
        return target.copy_(source, non_blocking)
    _follow_earlier_copies(source, False, non_blocking)
    memory.require_this_card(device)
    memory.require_room(source.numel() * dtype.itemsize)
    target = memory.adopt(_values(source).detach().to(dtype, copy=True, memory_format=order))
    _saturate_cast(source, target)
    _count(source, target, non_blocking)
    return target


def item(tensor: torch.Tensor) -> Any:
    """Implement `Tensor.item`, which waits for the card."""
    in_flight.deliver()
    TALLY.copied_to_host(tensor.itemsize, blocking=True)
    return _values(tensor).item()


def _follow_earlier_copies(source: torch.Tensor, to_host: bool, non_blocking: bool) -> None:
    """Complete the queued copies to the host, if this copy is ordered after them.

    That holds for a blocking copy to the host, and for a non-blocking one from it.
    """
    if to_host or (source.is_cpu and non_blocking):
        in_flight.deliver()


def _saturate_cast(source: torch.Tensor, target: torch.Tensor) -> None:
    """Apply the chip's saturation to a cast within the card. The host does any other cast."""
    if source.dtype != target.dtype and not source.is_cpu and not target.is_cpu:
        saturate(memory.host_alias(target))


def _count(source: torch.Tensor, target: torch.Tensor, non_blocking: bool) -> None:
    if source.is_cpu:
        TALLY.copied_to_device(target.nbytes)
    elif target.is_cpu:
        TALLY.copied_to_host(source.nbytes, blocking=not non_blocking)
    else:
        TALLY.launched("aten::copy_")


def _values(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu:
        return tensor
    formats.count_conversion(tensor)
    return memory.host_alias(tensor)


KERNELS: dict[Any, Kernel] = {
    aten._copy_from.default: copy_from,
    aten._to_copy.default: to_copy,
    aten._local_scalar_dense.default: item,
}
