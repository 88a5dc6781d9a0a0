"""Notes what each launch reads, writes and computes, for the counters and the search for races.

A kernel calls `reads`, `writes`, `ignores` or `computes` where the default would be wrong. By
default it reads each device argument whole, writes its results and `out`, leaves `workspace` alone,
and does one operation for each value of its largest tensor.
"""

import threading
from collections.abc import Iterable
from typing import Any

import torch

from ascend_overlay.simulator import hazards, timeline
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.hazards import History
from ascend_overlay.simulator.regions import Indices, Region

# Which allocation, which of its bytes, and whether they are written.
Access = tuple[History, Region, bool]


class _Declared(threading.local):
    def __init__(self) -> None:
        self.accesses: list[Access] = []
        self.flops: int | None = None


_DECLARED = _Declared()


def reads(tensor: torch.Tensor, *indices: torch.Tensor | None) -> None:
    """Declare that the running kernel reads `tensor[indices]`, where None stands for `:`.

    `tensor` is an argument, its host alias or a view of either, and the indices are on the host.
    Of an argument with any declaration, only what is declared counts.
    """
    _DECLARED.accesses.append(access(tensor, False, indices))


def writes(tensor: torch.Tensor, *indices: torch.Tensor | None) -> None:
    """Declare that the running kernel writes `tensor[indices]`, as for `reads`."""
    _DECLARED.accesses.append(access(tensor, True, indices))


def ignores(tensor: torch.Tensor) -> None:
    """Declare that the running kernel touches none of an argument, beyond what it declares."""
    reads(tensor, torch.empty(0, device="cpu"))


def computes(flops: int) -> None:
    """Add to the running kernel's arithmetic. A multiplication and an addition count as two."""
    _DECLARED.flops = (_DECLARED.flops or 0) + flops


def access(tensor: torch.Tensor, is_write: bool, indices: Indices = ()) -> Access:
    """Describe an access to a device tensor, or to the host alias of one."""
    history = getattr(tensor.untyped_storage(), "history", None)
    if history is None:
        if tensor.is_cpu and tensor.numel():
            raise ValueError("Traffic is declared on an argument or a view of it, not on a copy.")
        history = History(None)
    return history, Region(tensor, indices), is_write


def begin_kernel() -> None:
    _DECLARED.accesses, _DECLARED.flops = [], None


def end_kernel(name: str, arguments: Iterable[tuple[str, Any]], result: Any) -> None:
    """Count the launch of a torch_npu operator, with the defaults for what it has not declared."""
    given: list[torch.Tensor] = []
    outputs = device_tensors(result)
    for key, value in arguments:
        if key == "out":
            outputs += [x for x in device_tensors(value) if not any(x is y for y in outputs)]
        elif key != "workspace":
            given += device_tensors(value)
    accesses = [access(x, False) for x in given] + [access(x, True) for x in outputs]
    if declared := _DECLARED.accesses:
        starts = {(history, region.address) for history, region, _ in declared}
        accesses = declared + [
            (history, region, is_write)
            for history, region, is_write in accesses
            if not any(other is history and region.spans(start) for other, start in starts)
        ]
    launched(name, accesses, _DECLARED.flops)


def launched(name: str, accesses: list[Access], flops: int | None = 0) -> None:
    """Count a kernel with its traffic, and queue it on the current stream.

    With None for `flops`, it does one operation for each value of its largest access.
    """
    if CARD.is_capturing:
        return
    read = written = largest = 0
    for _, region, is_write in accesses:
        if region.numel > largest:
            largest = region.numel
        if is_write:
            written += region.numel * region.itemsize
        else:
            read += region.numel * region.itemsize
    enqueue(name, accesses, is_kernel=True)
    TALLY.ran(name, read, written, largest if flops is None else flops)


def enqueue(name: str, accesses: Iterable[Access], is_kernel: bool = False) -> timeline.Mark:
    """Add a task to the current stream, and reject it if it races with another stream's."""
    queue = timeline.THREAD.queue
    with timeline.LOCK:
        if queue.freed:
            hazards.check_freed(queue)
        mark = queue.advance(name, is_kernel)
        for history, region, is_write in accesses:
            history.add(mark, region, is_write)
    return mark


def touch(name: str, accesses: Iterable[Access]) -> None:
    """Add accesses to the current stream's last task, and reject them if they race."""
    queue = timeline.THREAD.queue
    with timeline.LOCK:
        for history, region, is_write in accesses:
            history.add(timeline.Mark(queue, queue.tick, name), region, is_write)


def device_tensors(value: Any) -> list[torch.Tensor]:
    """Return the device tensors in a value, or in its nested lists and tuples."""
    if isinstance(value, torch.Tensor):
        return [] if value.is_cpu or value.is_meta else [value]
    if isinstance(value, (list, tuple)):
        return [tensor for element in value for tensor in device_tensors(element)]
    return []
