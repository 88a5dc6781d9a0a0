"""Rejects work whose result on a card would depend on which of two streams runs first."""

from ascend_overlay.simulator.refusals import Refusal
from ascend_overlay.simulator.regions import Region
from ascend_overlay.simulator.timeline import Mark, Queue

_ADVICE = "Order the streams with `wait_stream` or an event"


class History:
    """Holds the unfinished reads and writes of one allocation."""

    __slots__ = ("accesses", "birth", "home", "is_shared", "recorded")

    def __init__(self, home: Queue | None) -> None:
        # The allocator gives a stream memory that its earlier tasks may still be using. A graph's
        # pool belongs to no stream.
        self.home = home
        self.birth = home.tick if home else 0
        self.is_shared = False  # another stream has used it
        self.recorded: tuple[Queue, ...] = ()  # by `Tensor.record_stream`
        self.accesses: dict[Queue, list[tuple[Mark, Region, bool]]] = {}

    def add(self, mark: Mark, region: Region, writes: bool) -> None:
        """Note an access, and reject it if it races with another. The caller holds the lock."""
        queue = mark.queue
        own = self.accesses.get(queue)
        if own is None:
            own = self.accesses[queue] = []
        elif own and own[0][0].tick <= queue.done:
            own[:] = [access for access in own if access[0].tick > queue.done]
        if queue is not self.home or self.is_shared:
            self.is_shared = True
            self._check(queue, region, writes)
        own.append((mark, region, writes))

    def release(self) -> None:
        """Give the memory back to its stream, which may reuse it under other streams' tasks."""
        for queue, accesses in list(self.accesses.items()):
            if self.home and queue is not self.home and accesses and queue not in self.recorded:
                self.home.freed.append(accesses[-1][0])

    def _check(self, queue: Queue, region: Region, writes: bool) -> None:
        for other_queue, accesses in self.accesses.items():
            if other_queue is queue:
                continue
            for mark, other, wrote in reversed(accesses):
                if queue.follows(mark):
                    break
                if (writes or wrote) and region.overlaps(other):
                    raise Refusal(
                        f"it {'writes' if writes else 'reads'} memory that {mark.name} may still "
                        f"be {'writing' if wrote else 'reading'} on another stream. {_ADVICE}"
                    )
        if writes and self.home and not queue.follows(Mark(self.home, self.birth, "")):
            raise Refusal(
                "it writes a tensor that was allocated on another stream, whose earlier work may "
                f"still be using that memory. {_ADVICE}"
            )


def check_freed(queue: Queue) -> None:
    """Reject a task on a stream that may have reused memory which another stream still needs."""
    while queue.freed:
        if not queue.follows(mark := queue.freed.pop()):
            queue.freed.clear()
            raise Refusal(
                f"a tensor of this stream was freed while {mark.name} may still be using it on "
                "another. Keep it until then, or call `Tensor.record_stream`"
            )
