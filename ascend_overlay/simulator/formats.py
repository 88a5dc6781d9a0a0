"""Simulates torch_npu's storage formats: plain (ND) and tiled (FRACTAL_NZ)."""

import math
import warnings
from collections.abc import Sequence

import torch

from ascend_overlay.simulator import memory, recording, timeline, traffic
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.memory import NzLayout
from ascend_overlay.simulator.refusals import require

ND = 2
NZ = 29
_TILED = (torch.float16, torch.bfloat16, torch.int8)
_MOVABLE = (torch.float16, torch.bfloat16, torch.float32)


def get_npu_format(self: torch.Tensor) -> int:
    require(memory.on_device(self), "the tensor must be on the device")
    return NZ if memory.allocation_of(self).nz else ND


def npu_format_cast(self: torch.Tensor, acl_format: int) -> torch.Tensor:
    """Return a copy of the tensor in this format, or the tensor itself if it has the format."""
    if get_npu_format(self) == acl_format:
        return self
    require(not CARD.is_capturing, "it is an operator of the older kind, which no graph can hold")
    layout = _layout(self.shape, self.dtype, acl_format)
    values = memory.host_alias(self).clone(memory_format=torch.contiguous_format)
    result = memory.adopt(values, layout)
    traffic.launched("npu_format_cast", [traffic.access(self, False), traffic.access(result, True)])
    return result


def empty_with_format(
    size: Sequence[int],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    acl_format: int = ND,
) -> torch.Tensor:
    place = torch.device(device or "cpu")
    require(place.type == "npu", f"device must be an NPU, not {device}")
    memory.require_this_card(place)
    dtype = dtype or torch.get_default_dtype()
    memory.require_dtype(dtype)
    layout = _layout(size, dtype, acl_format)
    memory.require_room(math.prod(size) * dtype.itemsize)
    return memory.adopt(memory.poison(torch.empty(size, dtype=dtype, device=memory.CPU)), layout)


def npu_change_data_ptr(dst: torch.Tensor, src: torch.Tensor, index: int) -> int:
    """Point `dst` at `src`'s storage, from element `index` on. Its format stays its own."""
    _require_plain_bytes(dst)
    require(memory.on_device(src), "the tensors must be on the device")
    require(dst.dtype == src.dtype, f"the dtypes must match, got {dst.dtype} and {src.dtype}")
    require(dst.dtype in _MOVABLE, f"it takes float16, bfloat16 or float32, not {dst.dtype}")
    require(dst.nbytes == dst.untyped_storage().nbytes(), "`dst` must be all of its storage")
    source = memory.allocation_of(src)
    # In any other NZ tensor a card's bytes are in another order than the simulator's.
    require(
        source.nz is None or (source.nz.shape[-1] == 16 and source.nz.shape[-2] % 16 == 0),
        "an NZ `src` must be one tile wide, with no padding",
    )
    start = index * dst.itemsize
    end = start + dst.nbytes
    require(start >= 0 and end <= source.host.nbytes(), f"index {index} is out of range")
    part = memory.Allocation(source.host[start:end], None, part_of=source.history)
    memory.point_at(dst, part.device_storage(), dst)
    if captured := recording.current():
        captured.aliased += source, part
    return 0


def copy_memory_(self: torch.Tensor, src: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    """Copy the bytes of `src` into `self`.

    This is stricter than a card, which checks neither sizes nor strides, and copies all of an NZ
    tensor.
    """
    _require_plain_bytes(self)
    _require_plain_bytes(src)
    require(self.dtype == src.dtype, f"the dtypes must match, got {self.dtype} and {src.dtype}")
    require(self.nbytes == src.nbytes, f"the sizes must match, got {self.nbytes} and {src.nbytes}")
    memory.host_alias(self).view(-1).copy_(memory.host_alias(src).view(-1))
    traffic.launched("copy_memory_", [traffic.access(src, False), traffic.access(self, True)])
    if not non_blocking:
        timeline.wait_for_stream()
    return self


def _require_plain_bytes(tensor: torch.Tensor) -> None:
    require(get_npu_format(tensor) == ND, "the tensor must be ND")
    require(tensor.is_contiguous(), "the tensor must be contiguous")


def keeps_tiles(tensor: torch.Tensor) -> bool:
    """Return whether the last two dimensions are whole NZ matrices, in the shape of their cast."""
    layout = memory.allocation_of(tensor).nz
    if layout is None:
        return False
    rows, columns = layout.shape[-2:]
    return (
        tensor.shape[-2:] == (rows, columns)
        and tensor.stride()[-2:] == (columns, 1)
        and int(tensor.storage_offset()) % max(rows * columns, 1) == 0
    )


def count_conversion(tensor: torch.Tensor) -> None:
    """Count a format conversion if the tensor is NZ.

    An operator that needs ND data converts such a tensor first, all of it.
    """
    if layout := memory.allocation_of(tensor).nz:
        TALLY.converted(layout.nbytes)


def _layout(shape: Sequence[int], dtype: torch.dtype, acl_format: int) -> NzLayout | None:
    """Check that a tensor can have this format, and return its NZ layout, or None for ND."""
    require(acl_format in (ND, NZ), f"the format must be {ND} (ND) or {NZ} (NZ), not {acl_format}")
    if acl_format == ND:
        return None
    if not CARD.allow_internal_format:
        # torch_npu does not raise here either.
        warnings.warn("allow_internal_format is False, so the tensor stays ND", stacklevel=2)
        return None
    require(dtype in _TILED, f"NZ holds 16-bit floats or int8, not {dtype}")
    require(len(shape) >= 2, f"NZ needs two dimensions or more, not {list(shape)}")
    require(len(shape) > 2 or 1 not in shape, f"an NZ matrix has no side of 1, got {list(shape)}")
    return NzLayout(tuple(shape), dtype)
