"""Implements the operators that allocate device memory and launch nothing."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ascend_overlay.simulator import memory
from ascend_overlay.simulator.aten.views import Kernel
from ascend_overlay.simulator.refusals import require

aten = torch.ops.aten


def empty(size: Sequence[int], **options: Any) -> torch.Tensor:
    dtype = _checked_dtype(size, options)
    order = options.get("memory_format")
    host = torch.empty(size, dtype=dtype, device=memory.CPU, memory_format=order)
    return memory.adopt(memory.poison(host))


def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> torch.Tensor:
    dtype = _checked_dtype(size, options)
    host = torch.empty_strided(size, stride, dtype=dtype, device=memory.CPU)
    memory.poison(_whole_storage(host))
    return memory.adopt(host)


def resize(tensor: torch.Tensor, size: Sequence[int], **options: Any) -> torch.Tensor:
    require(not memory.allocation_of(tensor).nz, "an NZ tensor cannot be resized")
    old = _whole_storage(memory.host_alias(tensor))
    needed = int(tensor.storage_offset()) + math.prod(size)
    if needed > len(old):
        grown = empty([needed], dtype=tensor.dtype)
        memory.host_alias(grown)[: len(old)] = old
        memory.point_at(tensor, grown.untyped_storage(), tensor)
    aten.resize_.default.redispatch(memory.CPU_KERNEL, tensor, size, **options)
    return tensor


def _checked_dtype(size: Sequence[int], options: dict[str, Any]) -> torch.dtype:
    """Check an allocation before it takes host memory, and return its dtype."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    memory.require_this_card(options.get("device"))
    memory.require_dtype(dtype)
    memory.require_room(math.prod(size) * dtype.itemsize)
    return dtype


def _whole_storage(host: torch.Tensor) -> torch.Tensor:
    return host.as_strided((host.untyped_storage().nbytes() // host.itemsize,), (1,), 0)


KERNELS: dict[Any, Kernel] = {
    aten.empty.memory_format: empty,
    aten.empty_strided.default: empty_strided,
    aten.resize_.default: resize,
}
