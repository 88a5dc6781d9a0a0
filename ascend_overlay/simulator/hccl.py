"""Simulates the process group backend `hccl`, by running gloo on each tensor's host memory."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_overlay.simulator import absent_peers, formats, memory, traffic
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.recording import recorded
from ascend_overlay.simulator.refusals import named, require

NAME = "hccl"
_BY_NAME: WeakValueDictionary[str, "Group"] = WeakValueDictionary()


def register() -> None:
    """Register the backend with `torch.distributed`."""
    dist.Backend.register_backend(NAME, Group, devices=["npu"])


def group_for_experts(name: str) -> "Group":
    """Return the group that an operator names, for dispatching to experts or combining."""
    require(name in _BY_NAME, "`group_ep` must be a name that `get_hccl_comm_name` gave")
    _BY_NAME[name].claim(for_experts=True)
    return _BY_NAME[name]


class Group(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._gloo: Any = absent_peers.host_group(store, rank, size, timeout)
        self._name = ""
        self._is_for_experts: bool | None = None

    def getBackendName(self) -> str:
        return NAME

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def _get_backend(self, device: torch.device) -> "Group":  # type: ignore[override]
        return self

    def get_hccl_comm_name(self, rankid: int) -> str:
        _BY_NAME[self._name] = self
        return self._name

    def claim(self, for_experts: bool) -> None:
        """Refuse a group that serves both the experts' own operators and any other collective."""
        if self._is_for_experts not in (None, for_experts):
            raise RuntimeError("hccl: dispatch and combine need their own group (simulated NPU)")
        self._is_for_experts = for_experts

    def swap_on_host(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each rank its number of the host's `rows`, and return those that arrive."""
        out = rows.new_empty((sum(received), *rows.shape[1:]))
        options = dist.distributed_c10d.AllToAllOptions()
        self._gloo.alltoall_base(out, rows, list(received), list(sent), options).wait()
        return out

    @recorded
    def allreduce(self, tensors: list[Tensor], options: Any) -> Any:
        if tensors[0].dtype is torch.int64:
            _require_all_collectives("an int64 all-reduce")
        buffers = self._buffers("all_reduce", tensors, tensors)
        return _finished(self._gloo.allreduce(buffers, options))

    def broadcast(self, tensors: list[Tensor], options: Any) -> Any:  # type: ignore[override]
        _require_all_collectives("broadcast")
        return self._gloo.broadcast(self._buffers("broadcast", tensors, tensors), options)

    @recorded
    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Any:
        sent, *received = self._buffers("all_gather", inputs + outputs[0], outputs[0])
        return _finished(self._gloo.allgather([received], [sent], options))

    def all_gather_single(self, output: Tensor, input: Tensor, options: Any) -> Any:  # type: ignore[override]
        parts = list(output.view(self.size(), *input.shape))
        # torch_npu makes this input contiguous.
        return self.allgather([parts], [input.contiguous()], options)

    @recorded
    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any) -> Any:
        _require_all_collectives("reduce-scatter")
        if input.numel() != self.size() * output.numel() or input.dtype != output.dtype:
            raise RuntimeError("hccl: reduce_scatter takes an output for each rank (simulated NPU)")
        parts, own = self._buffers("reduce_scatter", [input, output], [output])
        total = parts.clone()
        work = _finished(self._gloo.allreduce([total], options.reduceOp))
        own.copy_(total.view(self.size(), *own.shape)[self.rank()])
        return work

    @recorded
    def all_to_all_single(
        self, output: Tensor, input: Tensor, received: list[int], sent: list[int], options: Any
    ) -> Any:
        _require_all_collectives("all-to-all")
        rows, out = self._buffers("all_to_all", [input, output], [output])
        return _finished(self._gloo.alltoall_base(out, rows, received, sent, options))

    def send(self, tensors: list[Tensor], destination: int, tag: int) -> Any:
        return self._gloo.send(self._buffers("send", tensors, []), destination, tag)

    def recv(self, tensors: list[Tensor], source: int, tag: int) -> Any:
        return self._gloo.recv(self._buffers("recv", tensors, tensors), source, tag)

    def barrier(self, opts: Any = None) -> Any:
        return self._gloo.barrier()

    def _buffers(self, name: str, tensors: list[Tensor], written: list[Tensor]) -> list[Tensor]:
        """Check and count a collective, and return host aliases of its tensors."""
        self.claim(for_experts=False)
        for tensor in tensors:
            if not memory.on_device(tensor) or not tensor.is_contiguous():
                raise RuntimeError(
                    f"hccl: {name} takes contiguous tensors on the device (simulated NPU)"
                )
            formats.count_conversion(tensor)
        TALLY.exchanged(name, sum(tensor.nbytes for tensor in tensors))
        if not CARD.is_capturing:
            accesses = [traffic.access(x, any(x is y for y in written)) for x in tensors]
            named(f"hccl {name}", traffic.enqueue)(name, accesses)
        return [memory.host_alias(tensor) for tensor in tensors]


def _finished(work: Any) -> Any:
    """Wait for a collective now: in a replay nobody would, yet the next launch reads its result."""
    work.wait()
    return work


def _require_all_collectives(wanted: str) -> None:
    if not CARD.chip.has_all_collectives:
        raise RuntimeError(f"hccl: the {CARD.chip.device_name} lacks {wanted} (simulated NPU)")
