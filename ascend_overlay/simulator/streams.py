"""Simulates torch_npu's streams and events. Names and signatures are torch_npu's."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ascend_overlay.simulator import memory, recording, timeline
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.refusals import named, require
from ascend_overlay.simulator.timeline import LOCK, THREAD, Clock, Mark, Queue, Stall

_Device = torch.device | str | int | None


class Stream:
    """Runs its tasks in order, and in no order with another stream's unless it waits for them."""

    def __init__(self, device: _Device = None, priority: int = 0) -> None:
        CARD.start()
        self.device = memory.NPU
        self.queue = Queue()
        self._polled: Clock = {}

    def wait_event(self, event: "Event | ExternalEvent") -> None:
        event.wait(self)

    def wait_stream(self, stream: "Stream") -> None:
        self.wait_event(stream.record_event())

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def query(self) -> bool:
        """Return whether all its tasks are done, as for `Event.query`."""
        clock, before = self.queue.clock(), self._polled
        self._polled = clock
        return self.queue.stall is None and _poll(clock, again=clock == before)

    def synchronize(self) -> None:
        named("Stream.synchronize", timeline.wait_for_stream)(self.queue)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and other.queue is self.queue

    def __hash__(self) -> int:
        return hash(self.queue)


class Event:
    """Marks a position in a stream, for another stream or the host to wait for."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        self._clock: Clock = {}
        self._polled = False

    def record(self, stream: Stream | None = None) -> None:
        queue = _running("Event.record", stream)
        self._clock, self._polled = {} if CARD.is_capturing else queue.clock(), False

    def wait(self, stream: Stream | None = None) -> None:
        """Order the stream after the last record. With none, as on a card, this does nothing."""
        _running("Event.wait", stream).join(self._clock)

    def query(self) -> bool:
        """Return whether the work is done. Unless the host has waited, the first answer is no."""
        again, self._polled = self._polled, True
        return _poll(self._clock, again)

    def synchronize(self) -> None:
        named("Event.synchronize", timeline.wait)(self._clock)


class ExternalEvent:
    """Is a flag that `record` sets and `reset` clears. A stream may wait for it before it is set.

    A graph holds its waits and resets, so that work outside the graph can hold a replay back.
    """

    def __init__(self) -> None:
        self._clock: Clock | None = None
        self._last_reset: Mark | None = None

    def record(self, stream: Stream | None = None) -> None:
        named("ExternalEvent.record", self._record)(_running("ExternalEvent.record", stream))

    def wait(self, stream: Stream | None = None) -> None:
        self._queue_step(self._wait, _running("ExternalEvent.wait", stream))

    def reset(self, stream: Stream | None = None) -> None:
        self._queue_step(self._reset, _running("ExternalEvent.reset", stream))

    def _queue_step(self, step: recording.Step, queue: Queue) -> None:
        if capture := recording.current():
            capture.steps.append(step)
        else:
            run(queue, step())

    def _record(self, queue: Queue) -> None:
        require(not CARD.is_capturing, "a record within a graph is not simulated")
        require(
            self._last_reset is None or queue.follows(self._last_reset),
            "an earlier reset on another stream may yet undo this record, and a card would then "
            "hang. Make this stream wait for that one first",
        )
        self._clock = queue.clock()
        for stalled in list(timeline.STALLED):
            if stalled.stall and stalled.stall.event is self:
                _resume(stalled, stalled.stall)

    def _wait(self) -> Iterator[object]:
        while self._clock is None:
            yield self
        THREAD.queue.join(self._clock)

    def _reset(self) -> Iterator[object]:
        with LOCK:
            self._clock, self._last_reset = None, THREAD.queue.advance("ExternalEvent.reset")
        yield from ()


def run(queue: Queue, work: Iterator[object]) -> None:
    """Run work on a stream. If it yields an ExternalEvent, the rest runs when that is recorded."""
    _resume(queue, Stall(work, threading.get_ident()))


def _resume(queue: Queue, stall: Stall) -> None:
    current, THREAD.queue, stall.event = THREAD.queue, queue, None
    try:
        with TALLY.replaying(), torch.inference_mode():
            stall.event = next(stall.rest, None)
    finally:
        THREAD.queue = current
        with LOCK:
            queue.stall = stall if stall.event else None
            (timeline.STALLED.add if stall.event else timeline.STALLED.discard)(queue)
            timeline.STALL_ENDED.notify_all()


def current_stream(device: _Device = None) -> Stream:
    return _stream_of(THREAD.queue)


def default_stream(device: _Device = None) -> Stream:
    return _stream_of(timeline.DEFAULT)


def set_stream(stream: Stream | None) -> None:
    """Choose the calling thread's stream. Every thread starts on the default one."""
    if stream is not None:
        THREAD.queue = stream.queue


@contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    """Make a stream the current one within a `with` block."""
    before = THREAD.queue
    set_stream(stream)
    try:
        yield
    finally:
        THREAD.queue = THREAD.queue if stream is None else before


def record_stream(tensor: torch.Tensor, stream: Stream) -> None:
    """Implement `Tensor.record_stream`: once freed, the memory is kept for that stream's tasks."""
    if not memory.on_device(tensor):
        raise NotImplementedError("record_stream takes a tensor on the device (simulated NPU)")
    history = memory.allocation_of(tensor).history
    if stream.queue not in history.recorded:
        history.recorded += (stream.queue,)


@functools.cache
def _stream_of(queue: Queue) -> Stream:
    found = Stream()
    found.queue = queue
    return found


def _running(operator: str, stream: Stream | None) -> Queue:
    CARD.start()
    queue = stream.queue if stream else THREAD.queue
    named(operator, queue.require_running)()
    return queue


def _poll(clock: Clock, again: bool) -> bool:
    if again:
        named("query", timeline.finish)(clock)
    return timeline.is_finished(clock)
