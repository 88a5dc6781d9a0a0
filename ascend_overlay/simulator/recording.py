"""Records launches with their addresses and a copy of their host arguments, for a graph."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ascend_overlay.simulator import memory, timeline
from ascend_overlay.simulator.refusals import require
from ascend_overlay.simulator.timeline import Mark
from ascend_overlay.simulator.traffic import device_tensors

# What a graph holds besides launches. It yields any ExternalEvent that it must wait for.
Step = Callable[[], Iterator[object]]


@dataclass(eq=False)
class Buffer:
    """Refers to a device allocation that a graph uses, without keeping it alive."""

    allocation: weakref.ref[memory.Allocation]
    nbytes: int
    in_pool: bool  # allocated during the capture, so reserved for the graph's replays
    last_use: int = 0


@dataclass
class TensorRef:
    """Records where a tensor lies in a buffer, so that a replay can rebuild it."""

    buffer: Buffer
    dtype: torch.dtype
    # The offset, the shape and the strides.
    geometry: tuple[int | torch.SymInt, tuple[int, ...], tuple[int, ...]]

    def within(self, allocation: memory.Allocation) -> torch.Tensor:
        return memory.view_of(allocation, self.dtype, *self.geometry)


class Launch(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]  # with a TensorRef for each device tensor
    results: list[TensorRef]


@dataclass(eq=False)
class TaskGroup:
    """Names the launches of a graph that an update may give new arguments."""

    recording: "Recording"
    positions: list[int] = field(default_factory=list)  # among the recording's steps
    # What each call returned, with each tensor as its number among the call's device arguments.
    returned: list[Any] = field(default_factory=list)
    last_run: Mark | None = None
    last_update: Mark | None = None


class _Argument(NamedTuple):
    number: int | None  # None for a tensor that the call allocated


@dataclass
class Recording:
    """Holds the steps of one capture."""

    first_serial: int
    steps: list[Launch | Step] = field(default_factory=list)
    buffers: dict[int, Buffer] = field(default_factory=dict)  # by serial
    groups: dict[int, TaskGroup] = field(default_factory=dict)  # by a launch's position
    open_group: TaskGroup | None = None
    # Allocations that share their bytes, which a replay could not rebuild one by one.
    aliased: list[memory.Allocation] = field(default_factory=list)
    is_complete: bool = False

    def take(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Record a launch. It also runs, as only that gives the sizes of its results."""
        arguments = self.freeze((args, kwargs))
        result = function(*args, **kwargs)
        if group := self.open_group:
            numbers = {id(x): n for n, x in enumerate(_given(args, kwargs))}
            self.groups[len(self.steps)] = group
            group.positions.append(len(self.steps))
            group.returned.append(
                map_only(torch.Tensor, lambda x: _Argument(numbers.get(id(x))), result)
            )
        self.steps.append(Launch(function, arguments, [*map(self.place, device_tensors(result))]))
        return result

    def place(self, tensor: torch.Tensor) -> TensorRef:
        """Return a reference to a device tensor, and note that the current launch uses it."""
        found = memory.allocation_of(tensor)
        in_pool = found.serial >= self.first_serial and not self.is_complete
        buffer = Buffer(weakref.ref(found), found.host.nbytes(), in_pool)
        if self.is_complete:
            buffer = self.buffers.get(found.serial, buffer)
        else:
            buffer = self.buffers.setdefault(found.serial, buffer)
        buffer.last_use = len(self.steps)
        geometry = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
        return TensorRef(buffer, tensor.dtype, geometry)

    def freeze(self, arguments: Any) -> Any:
        """Return what a graph keeps of arguments: host tensors' copies, and references."""
        return map_only(torch.Tensor, lambda x: x.clone() if x.is_cpu else self.place(x), arguments)


@dataclass
class Update:
    """Gives the launches of a task group new arguments, one call after another."""

    group: TaskGroup
    queue: timeline.Queue
    launches: list[Launch] = field(default_factory=list)

    def take(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Keep a call's arguments for the replays. Nothing runs."""
        group, number = self.group, len(self.launches)
        require(timeline.THREAD.queue is self.queue, "the update's stream must be the current one")
        require(number < len(group.positions), "the update makes more calls than its task group")
        old = group.recording.steps[group.positions[number]]
        same = isinstance(old, Launch) and old.function is function
        require(same, "the update calls another operator than its task group")
        given = _given(args, kwargs)

        def find(argument: _Argument) -> torch.Tensor:
            require(argument.number is not None, "a call that allocates its results has no update")
            return given[argument.number or 0]

        result = map_only(_Argument, find, group.returned[number])
        places = [*map(group.recording.place, device_tensors(result))]
        self.launches.append(Launch(function, group.recording.freeze((args, kwargs)), places))
        return result


class _Thread(threading.local):
    taker: Recording | Update | None = None


THREAD = _Thread()


def current() -> Recording | None:
    """Return the capture that the calling thread is making, if any."""
    return THREAD.taker if isinstance(THREAD.taker, Recording) else None


def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function that queues work on the card, so that a capture or update takes its calls."""

    @functools.wraps(function)
    def launch(*args: Any, **kwargs: Any) -> Any:
        taker = THREAD.taker
        if taker is None:
            if timeline.STALLED:
                timeline.THREAD.queue.require_running()
            return function(*args, **kwargs)
        THREAD.taker = None  # what the function launches in turn is part of this launch
        try:
            return taker.take(function, args, kwargs)
        finally:
            THREAD.taker = taker

    return launch


def map_only(kind: type, function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of nested lists, tuples and dicts, with `function` applied to each `kind`.

    torch's `tree_map_only` takes about as long as a small kernel.
    """
    if isinstance(value, kind):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([map_only(kind, function, element) for element in value])
    if type(value) is dict:
        return {key: map_only(kind, function, element) for key, element in value.items()}
    return value


def _given(args: Any, kwargs: Any) -> list[torch.Tensor]:
    return device_tensors([args, [kwargs[key] for key in sorted(kwargs)]])
