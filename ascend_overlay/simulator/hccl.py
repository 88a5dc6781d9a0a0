"""Simulates the process group backend `hccl`, by running gloo on each tensor's host memory."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_overlay.simulator import formats, memory, traffic
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.recording import recorded
from ascend_overlay.simulator.refusals import named

NAME = "hccl"


def register() -> None:
    """Register the backend with `torch.distributed`."""
    dist.Backend.register_backend(NAME, _Group, devices=["npu"])


class _Group(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._name = ""

    def getBackendName(self) -> str:
        return NAME

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    @recorded
    def allreduce(self, tensors: list[Tensor], options: Any) -> Any:
        if tensors[0].dtype is torch.int64:
            _require_all_collectives("an int64 all-reduce")
        return _finished(self._gloo.allreduce(_buffers("all_reduce", tensors, tensors), options))

    def broadcast(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        _require_all_collectives("broadcast")
        return self._gloo.broadcast(_buffers("broadcast", tensors, tensors), options)

    @recorded
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Any:
        sent, *received = _buffers("all_gather", inputs + outputs[0], outputs[0])
        return _finished(self._gloo.allgather([received], [sent], options))

    def all_gather_single(self, output: Tensor, input: Tensor, options: Any) -> Any:  # type: ignore[override]
        parts = list(output.view(self.size(), *input.shape))
        # torch_npu makes this input contiguous.
        return self.allgather([parts], [input.contiguous()], options)

    def send(self, tensors: list[Tensor], destination: int, tag: int) -> Any:
        return self._gloo.send(_buffers("send", tensors, []), destination, tag)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> Any:
        return self._gloo.recv(_buffers("recv", tensors, tensors), source, tag)

    def barrier(self, opts: Any = None) -> Any:
        return self._gloo.barrier()


def _finished(work: Any) -> Any:
    """Wait for a collective now: in a replay nobody would, yet the next launch reads its result."""
    work.wait()
    return work


def _buffers(collective: str, tensors: list[Tensor], written: list[Tensor]) -> list[Tensor]:
    """Check and count a collective, and return host aliases of its tensors."""
    for tensor in tensors:
        if not memory.on_device(tensor) or not tensor.is_contiguous():
            raise RuntimeError(
                f"hccl: {collective} takes contiguous tensors on the device (simulated NPU)"
            )
        formats.count_conversion(tensor)
    TALLY.collectives[collective] += 1
    if not CARD.is_capturing:
        accesses = [traffic.access(x, any(x is y for y in written)) for x in tensors]
        named(f"hccl {collective}", traffic.enqueue)(collective, accesses)
    return [memory.host_alias(tensor) for tensor in tensors]


def _require_all_collectives(wanted: str) -> None:
    if not CARD.chip.has_all_collectives:
        raise RuntimeError(f"hccl: the {CARD.chip.device_name} lacks {wanted} (simulated NPU)")
