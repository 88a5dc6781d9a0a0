"""What the scheduler does about a KV transfer that failed."""

import time
from typing import Any

from vllm.outputs import RequestError

from ascend_overlay.connectors.base import connector_schedulers
from ascend_overlay.runner.scheduler.internals import blocks_of, invalidate_blocks


def fail_requests(scheduler: Any) -> None:
    for side in connector_schedulers(scheduler.connector):
        for request_id, message in side.failures.items():
            scheduler.grammar_compile_error_reqs[request_id] = RequestError("kv_transfer", message)


def start_over(scheduler: Any, invalid: set[int]) -> set[str]:
    """Preempts the requests that ran on those blocks, which suits any number of cache groups."""
    invalidate_blocks(scheduler, invalid)
    struck = [r for r in scheduler.running if invalid & blocks_of(scheduler, r.request_id)]
    for request in reversed(struck):
        scheduler.running.remove(request)
        if request.prefill_stats:  # or the client is told of a hit that it did not get
            request.prefill_stats.set(request.num_prompt_tokens, 0, 0)
        scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
    return {request.request_id for request in struck}
