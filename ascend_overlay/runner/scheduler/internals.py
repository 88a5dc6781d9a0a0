"""Wraps each use of the internal state of vLLM's Scheduler in a small function.

A patch that reaches one of these lists the attributes in its `relies_on`, for the version gate.
"""

import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vllm.outputs import RequestError
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.request import Request


class BlockUse(NamedTuple):
    """Says which blocks a request holds, and which of them its steps in flight write."""

    request: "Request"
    tables: tuple[list[int], ...]  # one for each cache group
    first_written: list[int]  # an index into each table

    def held(self) -> set[int]:
        return {block for table in self.tables for block in table} - {0}

    def written(self) -> set[int]:
        parts = zip(self.tables, self.first_written, strict=True)
        return {block for table, first in parts for block in table[first:]} - {0}


def block_use(scheduler: "Scheduler", request: "Request") -> BlockUse:
    """Describe a request's blocks as they are now. Block 0 is vLLM's null block."""
    manager = scheduler.kv_cache_manager
    settled = max(request.num_computed_tokens - request.num_in_flight_tokens, 0)
    firsts = [settled // group.block_size for group in manager.coordinator.single_type_managers]
    return BlockUse(request, manager.get_block_ids(request.request_id), firsts)


def unfinished_request(scheduler: "Scheduler", request_id: str) -> "Request | None":
    """Return the request with this id, or None if it has finished."""
    request = scheduler.requests.get(request_id)
    return None if request is None or request.is_finished() else request


def fail_request(scheduler: "Scheduler", request_id: str, error: "RequestError") -> None:
    """Have the scheduler end a request with an error, when it processes the step's output."""
    # Despite its name, this is the scheduler's one way to end a request with a message.
    scheduler.grammar_compile_error_reqs[request_id] = error


def fail_on_arrival(scheduler: "Scheduler", request: "Request", error: "RequestError") -> None:
    """Have a request that is about to be added end with an error, without being scheduled."""
    # It waits for a grammar that never comes, as one does whose grammar is invalid.
    request.status = type(request.status).WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
    request.structured_output_request = None
    fail_request(scheduler, request.request_id, error)


def is_output_dropped(request: "Request") -> bool:
    """Report whether the scheduler will discard the request's next output."""
    return bool(request.drop_stale_output and request.num_stale_output_tokens)


def recompute(scheduler: "Scheduler", request: "Request") -> None:
    """Drop the outputs that a request has in flight, and have it computed again."""
    if request.prefill_stats:  # or the client is told of a hit that it did not get
        request.prefill_stats.set(request.num_prompt_tokens, 0, 0)
    if request in scheduler.running:
        scheduler.running.remove(request)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
    else:  # it has been preempted already, and would still be given them
        request.drop_stale_output = True


def discard_cache(scheduler: "Scheduler", request: "Request") -> None:
    """Free the blocks of a request that is not running. It resumes from the prefix cache."""
    scheduler._free_request_blocks(request)
    request.num_computed_tokens = 0


def evict(scheduler: "Scheduler", blocks: set[int]) -> None:
    """Remove blocks from the prefix cache."""
    if blocks:  # an encoder has none
        scheduler.kv_cache_manager.evict_blocks(blocks)


def unheld(scheduler: "Scheduler", blocks: Iterable[int]) -> set[int]:
    """Return those of the blocks that no request and no transfer holds."""
    pool = scheduler.kv_cache_manager.block_pool
    return {block for block in blocks if not pool.blocks[block].ref_cnt}


def zero_in_next_step(scheduler: "Scheduler", blocks: set[int]) -> None:
    """Have the workers zero these blocks, after the steps in flight and before the next."""
    scheduler.kv_cache_manager.coordinator.single_type_managers[0].new_block_ids += blocks
    scheduler.needs_kv_cache_zeroing = True  # else `new_block_ids` never reaches the workers
