"""Keeps blocks that hold wrong values, from an overflow or a failed load, out of every answer.

The scheduler learns of them from a step's output. By then it has put them in the prefix cache, and
may have scheduled further steps that read them. What those write is wrong too.
"""

from collections import deque
from collections.abc import Container, Iterable, Set
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from ascend_overlay.runner.scheduler import internals
from ascend_overlay.runner.scheduler.internals import BlockUse, block_use

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


@dataclass
class _State:
    # Of the requests that gave up their blocks with a step in flight. It has a list for each of
    # the last outputs, as many as there can be steps in flight.
    released: deque[list[BlockUse]]
    # The source and destination of each block that those steps copy, in lists of the same kind.
    copies: deque[list[tuple[int, int]]]
    unzeroed: set[int] = field(default_factory=set)  # evicted, and waiting to be zeroed
    wrong: set[int] = field(default_factory=set)  # those of them that no request may read


_STATES: "WeakKeyDictionary[Scheduler, _State]" = WeakKeyDictionary()


def _state(scheduler: "Scheduler") -> _State:
    if scheduler not in _STATES:
        steps = scheduler.vllm_config.max_concurrent_batches
        _STATES[scheduler] = _State(deque([[]], steps), deque([[]], steps))
    return _STATES[scheduler]


def note_release(scheduler: "Scheduler", request: "Request") -> None:
    """Remember the blocks of a request that ends or is preempted, while a step still uses them."""
    if request.num_in_flight_tokens:
        _state(scheduler).released[-1].append(block_use(scheduler, request))


def note_copies(scheduler: "Scheduler", copies: Iterable[tuple[int, int]]) -> None:
    """Remember the copies of a step that was just scheduled.

    For a hit within a block, vLLM gives the reader a copy of it. A recurrent state's writer keeps
    its block, and the prefix cache gets the copy, which is then in no request's table.
    """
    _state(scheduler).copies[-1].extend(copies)


def blocks_of(scheduler: "Scheduler", request: "Request") -> set[int]:
    """Return the blocks that a request holds, and any that it gave up with a step in flight."""
    earlier = (use for use in chain(*_state(scheduler).released) if use.request is request)
    return block_use(scheduler, request).held().union(*(use.held() for use in earlier))


def invalidate(scheduler: "Scheduler", blocks: Set[int]) -> None:
    """Evict blocks from the prefix cache, and mark them for zeroing. Their holders go on."""
    internals.evict(scheduler, set(blocks))
    _state(scheduler).unzeroed |= blocks


def recompute_readers(
    scheduler: "Scheduler", blocks: Set[int], spared: Container[str] = ()
) -> set[str]:
    """Invalidate blocks and all that was computed from them. Return the ids of their readers.

    Those requests' outputs in flight are dropped, and they are computed again.
    """
    state, wrong = _state(scheduler), set(blocks)
    uses = [*chain(*state.released), *(block_use(scheduler, each) for each in scheduler.running)]
    readers: list[BlockUse] = []
    known = 0
    while len(wrong) > known:  # a reader's own blocks may have had a hit or a copy in turn
        known = len(wrong)
        wrong |= {copy for source, copy in chain(*state.copies) if source in wrong}
        readers = [use for use in uses if not wrong.isdisjoint(use.held())]
        wrong.update(*(use.written() for use in readers))
    invalidate(scheduler, wrong)
    state.wrong |= wrong
    requests = {
        use.request.request_id: use.request
        for use in readers
        if use.request.request_id not in spared and not use.request.is_finished()
    }
    for request in reversed(requests.values()):  # each goes to the front of the queue
        internals.recompute(scheduler, request)
    return set(requests)


def recompute_late_readers(scheduler: "Scheduler") -> None:
    """Recompute the requests that had a hit on wrong blocks, and then waited for a transfer."""
    state = _state(scheduler)
    if not state.wrong:
        return
    # What was released or copied before the last output has been looked at then.
    uses = [*state.released[-1], *(block_use(scheduler, each) for each in scheduler.running)]
    read = {source for source, _ in state.copies[-1]}.union(*(use.held() for use in uses))
    if not state.wrong.isdisjoint(read):
        recompute_readers(scheduler, state.wrong)


def after_output(scheduler: "Scheduler") -> None:
    """Have the workers zero the invalidated blocks that nothing holds any longer.

    A kernel that loads whole blocks would pass a NaN on to their next owner, masked or not.
    Blocks that are still held must wait, as a transfer would take the zeros for good values.
    """
    state = _state(scheduler)
    state.released.append([])
    state.copies.append([])
    if state.unzeroed and (free := internals.unheld(scheduler, state.unzeroed)):
        state.unzeroed -= free
        state.wrong -= free
        internals.evict(scheduler, free)  # another request may have had them meanwhile
        internals.zero_in_next_step(scheduler, free)
