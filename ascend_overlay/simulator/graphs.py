"""Simulates `torch.npu.NPUGraph`: records launches once, and repeats them on the same addresses.

A card runs nothing while it captures. Here each launch must run, to size its results, so those
are overwritten with NaN (or -1) when the capture ends.
"""

import functools
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ascend_overlay.simulator import memory, recording, streams, timeline, traffic
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.chips import GRAPH_UPDATES, GRAPHS
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.recording import (
    Buffer,
    Launch,
    Recording,
    TaskGroup,
    TensorRef,
    Update,
)
from ascend_overlay.simulator.refusals import Refusal, named, names_refusals, require
from ascend_overlay.simulator.settings import MISSING_OPS
from ascend_overlay.simulator.streams import Stream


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


class NPUGraph:
    """Holds the launches of one capture, and replays them."""

    def __init__(self) -> None:
        self._recording: Recording | None = None
        self._pool = Pool()

    def replay(self) -> None:
        named(GRAPHS, self._replay)()

    def _replay(self) -> None:
        if self._recording is None:
            raise Refusal("nothing was captured")
        queue = timeline.THREAD.queue
        queue.require_running()
        streams.run(queue, self._run(self._recording))
        TALLY.launched(GRAPHS)

    def _run(self, captured: Recording) -> Iterator[object]:
        count = len(captured.steps) // (2 if GRAPHS in CARD.settings.wrong_ops else 1)
        held = self._pool.nbytes
        self._pool.hold(0)  # during the replay, each temporary is charged as it is allocated
        temporaries: dict[Buffer, memory.Allocation] = {}
        try:
            for number in range(count):
                step = captured.steps[number]  # an update may have replaced it during a stall
                if not isinstance(step, Launch):
                    yield from step()
                    continue
                if group := captured.groups.get(number):
                    _require_update_done(group)
                _repeat(step, temporaries)
                if group:
                    queue = timeline.THREAD.queue
                    group.last_run = timeline.Mark(queue, queue.tick, GRAPHS)
                for buffer in [buffer for buffer in temporaries if buffer.last_use <= number]:
                    del temporaries[buffer]
        finally:
            temporaries.clear()
            self._pool.hold(held)


# Whether each graph that is alive holds collectives.
_LIVE: weakref.WeakKeyDictionary[NPUGraph, bool] = weakref.WeakKeyDictionary()


@contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: Pool | None = None,
    stream: Stream | None = None,
    auto_dispatch_capture: bool = False,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    """Capture the launches of the `with` block into `npu_graph`."""
    before = streams.current_stream()
    named(GRAPHS, timeline.wait_for_card)()
    # As in torch_npu, this stream stays current if the next check fails.
    streams.set_stream(stream or _capture_stream())
    named(GRAPHS, _require_capture)(auto_dispatch_capture)
    collectives = TALLY.collectives.total()
    peak = CARD.peak
    CARD.peak = CARD.allocated
    recording.THREAD.taker = captured = Recording(next(memory.SERIALS))
    CARD.capturing_thread = threading.get_ident()
    try:
        yield
    finally:
        recording.THREAD.taker = CARD.capturing_thread = None
        streams.set_stream(before)
        temporaries = CARD.peak - CARD.allocated
        CARD.peak = max(peak, CARD.peak)
    named(GRAPHS, require)(captured.open_group is None, "a task group was not ended")
    named(GRAPHS, _take_streams)(npu_graph, TALLY.collectives.total() > collectives)
    for buffer in captured.buffers.values():
        if buffer.in_pool and (kept := buffer.allocation()):
            kept.host.fill_(0xFF)  # NaN in any float, and -1 in any integer
    captured.is_complete = True
    npu_graph._recording = captured
    npu_graph._pool = pool or npu_graph._pool
    npu_graph._pool.hold(max(npu_graph._pool.nbytes, temporaries))


def graph_pool_handle() -> Pool:
    """Return a new memory pool, which several graphs may share."""
    return Pool()


def is_current_stream_capturing() -> bool:
    return CARD.is_capturing


@names_refusals
def graph_task_group_begin(stream: Stream) -> None:
    """Begin a group of captured launches, whose arguments can be updated later."""
    require(CARD.chip.has_graph_updates, f"the {CARD.chip.device_name} cannot update a graph")
    missing = GRAPH_UPDATES in CARD.settings.missing_ops
    require(not missing, f"the installed CANN cannot update a graph, as {MISSING_OPS} says")
    captured = _capture_on(stream)
    require(captured.open_group is None, "another task group is open")
    captured.open_group = TaskGroup(captured)


@names_refusals
def graph_task_group_end(stream: Stream) -> TaskGroup:
    """End the group, and return its handle."""
    captured = _capture_on(stream)
    group, captured.open_group = captured.open_group, None
    if group is None:
        raise Refusal("no task group is open")
    return group


@names_refusals
def graph_task_update_begin(stream: Stream, handle: TaskGroup) -> None:
    """Let the next calls on `stream` replace the group's launches, and not run."""
    require(recording.THREAD.taker is None, "a capture or another update is under way")
    require(handle.recording.is_complete, "the task group's capture did not succeed")
    stream.queue.require_running()
    require(
        handle.last_run is None or stream.queue.follows(handle.last_run),
        "an earlier replay may not have run this task yet. Make this stream wait for that one, "
        "before the next replay",
    )
    recording.THREAD.taker = Update(handle, stream.queue)


@names_refusals
def graph_task_update_end(stream: Stream) -> None:
    """End the update. The group keeps its new arguments until the next one."""
    update = recording.THREAD.taker
    if not isinstance(update, Update) or update.queue is not stream.queue:
        raise Refusal("no update is under way on this stream")
    recording.THREAD.taker = None
    group = update.group
    require(len(update.launches) == len(group.positions), "the update left out a launch")
    if GRAPH_UPDATES not in CARD.settings.wrong_ops:
        for position, launch in zip(group.positions, update.launches, strict=True):
            group.recording.steps[position] = launch
    with timeline.LOCK:
        group.last_update = stream.queue.advance(GRAPH_UPDATES)
        TALLY.graph_updates += 1


@functools.cache
def _capture_stream() -> Stream:
    return Stream()


def _capture_on(stream: Stream) -> Recording:
    captured = recording.current()
    if captured is None or stream.queue is not timeline.THREAD.queue:
        raise Refusal("the stream is not capturing")
    return captured


def _require_capture(auto_dispatch_capture: bool) -> None:
    missing = GRAPHS in CARD.settings.missing_ops
    require(not missing, f"the installed CANN cannot capture, as {MISSING_OPS} says")
    require(CARD.capturing_thread is None, "another capture is under way")
    require(timeline.THREAD.queue is not timeline.DEFAULT, "the default stream cannot capture")
    require(not auto_dispatch_capture, "`auto_dispatch_capture` is not simulated")


def _take_streams(npu_graph: NPUGraph, has_collectives: bool) -> None:
    chip, with_collectives = CARD.chip, sum(_LIVE.values()) + has_collectives
    streams_needed = len(_LIVE) + 1 + 2 * with_collectives
    require(streams_needed <= chip.max_streams, "stream resources are insufficient (error 207008)")
    most = chip.max_collective_graphs or with_collectives
    require(with_collectives <= most, f"the card has events for {most} graphs with collectives")
    _LIVE[npu_graph] = has_collectives


def _require_update_done(group: TaskGroup) -> None:
    require(
        group.last_update is None or timeline.THREAD.queue.follows(group.last_update),
        "a task may run before its update on another stream. Capture a wait for an ExternalEvent "
        "in front of it, and record that after the update",
    )


def _repeat(launch: Launch, temporaries: dict[Buffer, memory.Allocation]) -> None:
    """Run a launch again, and leave its results where the capture had them."""

    def rebuild(place: TensorRef) -> torch.Tensor:
        buffer = place.buffer
        if allocation := temporaries.get(buffer) or buffer.allocation():
            return place.within(allocation)
        require(buffer.in_pool, "a tensor that the graph uses has been freed since its capture")
        fresh = torch.full((buffer.nbytes,), 0xFF, dtype=torch.uint8, device=memory.CPU)
        temporaries[buffer] = memory.Allocation(fresh.untyped_storage(), None)
        return place.within(temporaries[buffer])

    args, kwargs = recording.map_only(TensorRef, rebuild, launch.arguments)
    results = traffic.device_tensors(launch.function(*args, **kwargs))
    for place, tensor in zip(launch.results, results, strict=True):
        made = memory.allocation_of(tensor)
        captured = temporaries.get(place.buffer) or place.buffer.allocation()
        if captured is None:
            temporaries[place.buffer] = made
        elif captured is not made:
            target = memory.host_alias(place.within(captured))
            target.copy_(memory.host_alias(tensor))
            traffic.touch(GRAPHS, [traffic.access(target, True)])
