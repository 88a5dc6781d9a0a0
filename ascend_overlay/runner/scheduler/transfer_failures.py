"""Handles failed KV transfers in the scheduler."""

from typing import TYPE_CHECKING

from vllm.outputs import RequestError

from ascend_overlay.connectors.base import connector_schedulers
from ascend_overlay.runner.scheduler.internals import fail_request
from ascend_overlay.runner.scheduler.invalid_blocks import recompute_readers

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler


def fail_requests(scheduler: "Scheduler") -> None:
    """Fail each request for which a connector has reported an error, with that message."""
    for each in connector_schedulers(scheduler.connector):
        for request_id, message in each.failures.items():
            fail_request(scheduler, request_id, RequestError("kv_transfer", message))


def start_over(scheduler: "Scheduler", invalid: set[int]) -> set[str]:
    """Preempt the requests that ran on the `invalid` blocks, and return their ids.

    They are then recomputed, which works with any number of cache groups.
    """
    return recompute_readers(scheduler, invalid)
