"""Wraps each use of the internal state of vLLM's Scheduler in a small function.

A patch that reaches one of these lists the attributes in its `relies_on`, for the version gate.
"""

import time
from collections.abc import Container, Iterable, Set
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from vllm.outputs import RequestError
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request

# For each scheduler, the invalidated blocks that have not been zeroed yet.
_UNZEROED: "WeakKeyDictionary[Scheduler, set[int]]" = WeakKeyDictionary()


def unfinished_request(scheduler: "Scheduler", request_id: str) -> "Request | None":
    """Return the request with this id, or None if it has finished."""
    request = scheduler.requests.get(request_id)
    return None if request is None or request.is_finished() else request


def fail_request(scheduler: "Scheduler", request_id: str, error: "RequestError") -> None:
    """Have the scheduler end a request with an error, when it processes the step's output."""
    # Despite its name, this is the scheduler's one way to end a request with a message.
    scheduler.grammar_compile_error_reqs[request_id] = error


def recompute_holders(
    scheduler: "Scheduler", blocks: Set[int], spared: Container[str] = ()
) -> set[str]:
    """Invalidate blocks, and preempt the running requests that hold any. Return their ids.

    Their outputs of this step are dropped, and they are computed again.
    """
    invalidate_blocks(scheduler, blocks)
    holders = [
        request
        for request in scheduler.running
        if request.request_id not in spared and blocks & blocks_of(scheduler, request.request_id)
    ]
    for request in reversed(holders):
        if request.prefill_stats:  # or the client is told of a hit that it did not get
            request.prefill_stats.set(request.num_prompt_tokens, 0, 0)
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
    return {request.request_id for request in holders}


def blocks_of(scheduler: "Scheduler", request_id: str) -> set[int]:
    """Return the ids of a request's blocks in every cache group, without the null block."""
    tables = scheduler.kv_cache_manager.get_block_ids(request_id)
    return {block for table in tables for block in table} - {0}


def invalidate_blocks(scheduler: "Scheduler", ids: Iterable[int]) -> None:
    """Evict blocks that hold wrong values from the prefix cache, and mark them for zeroing."""
    if invalid := set(ids):  # an encoder has no blocks
        scheduler.kv_cache_manager.evict_blocks(invalid)
        _UNZEROED.setdefault(scheduler, set()).update(invalid)


def zero_released_blocks(scheduler: "Scheduler") -> None:
    """Have the workers zero the invalidated blocks that nothing holds any longer.

    A kernel that loads whole blocks would pass a NaN on to their next owner, masked or not.
    Blocks that are still held must wait, as a transfer would take the zeros for good values.
    """
    if not (unzeroed := _UNZEROED.get(scheduler)):
        return
    manager = scheduler.kv_cache_manager
    if released := {n for n in unzeroed if not manager.block_pool.blocks[n].ref_cnt}:
        unzeroed -= released
        manager.evict_blocks(released)  # another request may have had them meanwhile
        manager.coordinator.single_type_managers[0].new_block_ids += released
        scheduler.needs_kv_cache_zeroing = True  # else `new_block_ids` never reaches the workers
