"""Implements copies to the device, from it and within it."""

import warnings
from typing import Any

import torch

from ascend_overlay.simulator import formats, memory, pinned, timeline, traffic
from ascend_overlay.simulator.arithmetic import saturate
from ascend_overlay.simulator.aten.views import Kernel
from ascend_overlay.simulator.counters import TALLY

aten = torch.ops.aten

_UPLOAD = "a copy from the host"
_DOWNLOAD = "a copy to the host"


def copy_from(
    source: torch.Tensor, target: torch.Tensor, non_blocking: bool = False
) -> torch.Tensor:
    """Implement `Tensor.copy_`."""
    if source.is_cpu:
        _upload(source, target, non_blocking)
    elif target.is_cpu:
        _download(source, target, non_blocking)
    else:
        _values(target).copy_(_values(source))
        _count_copy(source, target)
    return target


def to_copy(source: torch.Tensor, *, non_blocking: bool = False, **options: Any) -> torch.Tensor:
    """Implement `Tensor.to`, as torch's own needs a pinned allocator for a non-blocking copy."""
    device = options.get("device") or source.device
    dtype = options.get("dtype") or source.dtype
    if dtype is torch.float64 and source.device.type == device.type == "npu":
        # As torch_npu does.
        warnings.warn("the NPU has no float64, so the cast gives float32", stacklevel=1)
        dtype = torch.float32
    order = options.get("memory_format") or torch.preserve_format
    if source.is_meta or device.type != "npu":
        target = torch.empty_like(source, dtype=dtype, device=device, memory_format=order)
        if non_blocking and target.is_cpu:
            pinned.pin(target)
        return target.copy_(source, non_blocking)
    memory.require_this_card(device)
    memory.require_room(source.numel() * dtype.itemsize)
    if source.is_cpu:
        target = memory.adopt(torch.empty_like(source.detach(), dtype=dtype, memory_format=order))
        _upload(source, target, non_blocking)
    else:
        target = memory.adopt(_values(source).to(dtype, copy=True, memory_format=order))
        _count_copy(source, target)
    return target


def item(tensor: torch.Tensor) -> Any:
    """Implement `Tensor.item`, which waits for the card."""
    TALLY.copied_to_host(tensor.itemsize)
    timeline.wait_for_stream()
    traffic.touch(_DOWNLOAD, [traffic.access(tensor, False)])
    return _values(tensor).item()


def _upload(source: torch.Tensor, target: torch.Tensor, non_blocking: bool) -> None:
    """Copy from the host. Unless that is pinned and non-blocking, the stream must finish first."""
    TALLY.copied_to_device(target.nbytes)
    accesses = [traffic.access(target, True)]
    if non_blocking and pinned.copies_directly(source, target):
        with timeline.LOCK:
            pinned.follow_earlier_copies(source, is_upload=True)
            pinned.queue_upload(traffic.enqueue(_UPLOAD, accesses), source)
        _count_cast(source, target)
    else:
        timeline.wait_before_upload()
        traffic.touch(_UPLOAD, accesses)
    _values(target).copy_(source.detach())


def _download(source: torch.Tensor, target: torch.Tensor, non_blocking: bool) -> None:
    """Copy to the host. A non-blocking copy arrives only when the host next waits for it."""
    TALLY.copied_to_host(source.nbytes)
    accesses = [traffic.access(source, False)]
    if non_blocking and pinned.copies_directly(target, source):
        _count_cast(source, target)
    else:
        timeline.wait_for_stream()
    if non_blocking:
        with timeline.LOCK:
            pinned.follow_earlier_copies(target, is_upload=False)
            pinned.queue_download(traffic.enqueue(_DOWNLOAD, accesses), target, _values(source))
    else:
        traffic.touch(_DOWNLOAD, accesses)
        target.copy_(_values(source))


def _count_cast(source: torch.Tensor, target: torch.Tensor) -> None:
    """Count the cast of a copy that does not wait, which torch_npu leaves to the card."""
    if source.dtype != target.dtype:
        TALLY.ran("aten::copy_", source.nbytes, target.nbytes)


def _count_copy(source: torch.Tensor, target: torch.Tensor) -> None:
    """Count a copy within the card, and apply the chip's saturation if it is a cast."""
    if source.dtype != target.dtype:
        saturate(memory.host_alias(target))
    traffic.launched("aten::copy_", [traffic.access(source, False), traffic.access(target, True)])


def _values(tensor: torch.Tensor) -> torch.Tensor:
    formats.count_conversion(tensor)
    return memory.host_alias(tensor)


KERNELS: dict[Any, Kernel] = {
    aten._copy_from.default: copy_from,
    aten._to_copy.default: to_copy,
    aten._local_scalar_dense.default: item,
}
