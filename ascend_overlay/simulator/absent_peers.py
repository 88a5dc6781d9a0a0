"""Lets a process be one rank of many. The ranks that are absent give what this one gives."""

from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future

_NAME = "absent_peers"
_is_making_one = False


def join(rank: int, world_size: int, present: Collection[int], store: dist.Store) -> None:
    """Start torch.distributed. From now on, only groups within `present` really communicate."""
    dist.Backend.register_backend(_NAME, AbsentPeers, devices=["cpu"])
    dist.init_process_group(_NAME, store=store, rank=rank, world_size=world_size)
    new_group: Callable[..., Any] = dist.new_group

    def make(ranks: Sequence[int], backend: str = "hccl", **options: Any) -> Any:
        global _is_making_one
        _is_making_one = len(ranks) == 1 or not set(ranks) <= set(present)
        is_replaced = _is_making_one and backend == "gloo"
        return new_group(ranks, backend=_NAME if is_replaced else backend, **options)

    vars(dist)["new_group"] = make


def host_group(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """Return what moves the bytes of the group of cards that is being made."""
    return (AbsentPeers if _is_making_one else dist.ProcessGroupGloo)(store, rank, size, timeout)


class AbsentPeers(dist.ProcessGroup):
    """Answers collectives on the host's tensors, with no connection."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._name = ""

    def getBackendName(self) -> str:
        return _NAME

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> Any:  # type: ignore[override]
        """Leave the values, but fill a table of integers in which each rank has a column."""
        for table in tensors:
            if table.dim() == 2 and table.shape[1] == self.size() and table.dtype is torch.int32:
                table.copy_(table[:, self.rank(), None].clone())
        return _done()

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], *options: Any) -> Any:  # type: ignore[override]
        for part in outputs[0]:
            part.copy_(inputs[0])
        return _done()

    def alltoall_base(self, output: Tensor, input: Tensor, *sizes_and_options: Any) -> Any:
        output.copy_(input)  # each peer sends as much as it gets
        return _done()

    def barrier(self, opts: Any = None) -> Any:
        return _done()


def _done() -> Any:
    future: torch.futures.Future[None] = torch.futures.Future()
    future.set_result(None)
    return _create_work_from_future(future)
