"""Simulates `torch.npu.NPUGraph`: records launches once, and repeats them on the same addresses.

A card runs nothing while it captures. Here each launch must run, to size its results, so those
are overwritten with NaN (or -1) when the capture ends.
"""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ascend_overlay.simulator import in_flight, memory
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.chips import GRAPHS
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.refusals import named, require
from ascend_overlay.simulator.settings import MISSING_OPS


@dataclass(eq=False)
class _Buffer:
    """Refers to a device allocation that a graph uses, without keeping it alive."""

    allocation: weakref.ref[memory.Allocation]
    nbytes: int
    in_pool: bool  # allocated during the capture, so reserved for the graph's replays
    last_use: int = 0


@dataclass
class _TensorRef:
    """Records where a tensor lies in a buffer, so that a replay can rebuild it."""

    buffer: _Buffer
    dtype: torch.dtype
    # The offset, the shape and the strides.
    geometry: tuple[int | torch.SymInt, tuple[int, ...], tuple[int, ...]]

    def within(self, allocation: memory.Allocation) -> torch.Tensor:
        return memory.view_of(allocation, self.dtype, *self.geometry)


class _Launch(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # with a _TensorRef for each device tensor
    results: list[_TensorRef]


class Pool:
    """Reserves the memory that the largest of its graphs needs for temporaries."""

    nbytes = 0

    def hold(self, nbytes: int) -> None:
        """Change the reservation to `nbytes`."""
        CARD.allocated -= self.nbytes
        self.nbytes = 0
        memory.charge(nbytes)
        self.nbytes = nbytes

    def __del__(self) -> None:
        CARD.allocated -= self.nbytes


@dataclass
class _Recording:
    first_serial: int
    launches: list[_Launch] = field(default_factory=list)
    buffers: dict[int, _Buffer] = field(default_factory=dict)  # by serial
    within_launch: bool = False

    def place(self, tensor: torch.Tensor) -> _TensorRef:
        """Return a reference to a device tensor, and note that the current launch uses it."""
        found = memory.allocation_of(tensor)
        new = _Buffer(
            allocation=weakref.ref(found),
            nbytes=found.host.nbytes(),
            in_pool=found.serial >= self.first_serial,
        )
        buffer = self.buffers.setdefault(found.serial, new)
        buffer.last_use = len(self.launches)
        geometry = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return _TensorRef(buffer, tensor.dtype, geometry)

    def freeze(self, tensor: torch.Tensor) -> torch.Tensor | _TensorRef:
        """Return what a graph keeps of an argument: a host tensor's copy, or a reference."""
        return tensor.clone() if tensor.is_cpu else self.place(tensor)


_recording: _Recording | None = None


def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that queues work on the card, so that a capture records its calls."""

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        recording = _recording
        if recording is None or recording.within_launch or not CARD.is_capturing:
            return function(*args, **kwargs)
        recording.within_launch = True
        try:
            arguments = tree_map_only(torch.Tensor, recording.freeze, (args, kwargs))
            result = function(*args, **kwargs)
            places = [recording.place(tensor) for tensor in _device_tensors(result)]
            recording.launches.append(_Launch(function, arguments, places))
            return result
        finally:
            recording.within_launch = False

    return launch


class NPUGraph:
    """Holds the launches of one capture, and replays them."""

    def __init__(self) -> None:
        self._launches: list[_Launch] | None = None
        self._pool = Pool()

    def replay(self) -> None:
        named(GRAPHS, self._replay)()

    def _replay(self) -> None:
        require(self._launches is not None, "nothing was captured")
        launches = self._launches or []
        if GRAPHS in CARD.settings.wrong_ops:
            launches = launches[: len(launches) // 2]
        held = self._pool.nbytes
        self._pool.hold(0)  # during the replay, each temporary is charged as it is allocated
        try:
            with _counting_into(TALLY.replayed), torch.inference_mode():
                _run(launches)
        finally:
            self._pool.hold(held)
        TALLY.launched(GRAPHS)


@contextmanager
def graph(
    npu_graph: NPUGraph, pool: Pool | None = None, capture_error_mode: str = "global"
) -> Iterator[None]:
    """Capture the launches of the `with` block into `npu_graph`."""
    global _recording
    stream = CARD.stream
    CARD.stream = "capture"  # as in torch_npu, it stays current if the next check fails
    named(GRAPHS, _require_graphs)()
    in_flight.deliver()
    TALLY.waited()
    peak = CARD.peak
    CARD.peak = CARD.allocated
    _recording = recording = _Recording(next(memory.SERIALS))
    CARD.capturing_thread = threading.get_ident()
    try:
        with _counting_into(Counter()):
            yield
    finally:
        _recording = CARD.capturing_thread = None
        CARD.stream = stream
        temporaries = CARD.peak - CARD.allocated
        CARD.peak = max(peak, CARD.peak)
    for buffer in recording.buffers.values():
        if buffer.in_pool and (kept := buffer.allocation()):
            kept.host.fill_(0xFF)  # NaN in any float, and -1 in any integer
    npu_graph._launches = recording.launches
    npu_graph._pool = pool or npu_graph._pool
    npu_graph._pool.hold(max(npu_graph._pool.nbytes, temporaries))


def graph_pool_handle() -> Pool:
    """Return a new memory pool, which several graphs may share."""
    return Pool()


def _require_graphs() -> None:
    missing = GRAPHS in CARD.settings.missing_ops
    require(not missing, f"the installed CANN cannot capture, as {MISSING_OPS} says")
    require(_recording is None, "another capture is under way")


def _run(launches: list[_Launch]) -> None:
    """Repeat the launches, and free each temporary after its last use."""
    temporaries: dict[_Buffer, memory.Allocation] = {}

    def find(buffer: _Buffer) -> memory.Allocation:
        if allocation := temporaries.get(buffer) or buffer.allocation():
            return allocation
        require(buffer.in_pool, "a tensor that the graph uses has been freed since its capture")
        fresh = torch.full((buffer.nbytes,), 0xFF, dtype=torch.uint8, device=memory.CPU)
        return temporaries.setdefault(buffer, memory.Allocation(fresh.untyped_storage(), None))

    for number, launch in enumerate(launches):
        args, kwargs = tree_map_only(
            _TensorRef, lambda place: place.within(find(place.buffer)), launch.arguments
        )
        results = _device_tensors(launch.function(*args, **kwargs))
        for place, tensor in zip(launch.results, results, strict=True):
            made = memory.allocation_of(tensor)
            captured = temporaries.get(place.buffer) or place.buffer.allocation()
            if captured is None:
                temporaries[place.buffer] = made
            elif captured is not made:
                memory.host_alias(place.within(captured)).copy_(memory.host_alias(tensor))
        for buffer in [buffer for buffer in temporaries if buffer.last_use <= number]:
            del temporaries[buffer]


def _device_tensors(result: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and memory.on_device(x)]


@contextmanager
def _counting_into(counter: Counter[str]) -> Iterator[None]:
    launches = TALLY.launches
    TALLY.launches = counter
    try:
        yield
    finally:
        TALLY.launches = launches
