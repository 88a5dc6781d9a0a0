"""Fails, in the scheduler, each request that the runner flagged.

A positive `num_nans_in_logits` means that its outputs are not finite. A negative one is a Failure.
"""

from typing import TYPE_CHECKING

import torch
from vllm.outputs import RequestError

from ascend_overlay.logger import logger
from ascend_overlay.runner.sample.request_failures import Failure, NonFiniteReport
from ascend_overlay.runner.scheduler.internals import (
    block_use,
    fail_request,
    is_output_dropped,
    unfinished_request,
)
from ascend_overlay.runner.scheduler.invalid_blocks import blocks_of, invalidate, recompute_readers

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput


def describe_non_finite(dtype: torch.dtype) -> str:
    """Return the error message for outputs that are not finite in this dtype."""
    if dtype == torch.float16:
        return (
            "The model's values are out of range, most likely from float16 overflow: one "
            "reached 65504. This input needs bfloat16 or float32, on a device that has them."
        )
    return (
        f"The model's outputs are not finite in {dtype}, so this is no float16 overflow. "
        "Check the checkpoint for damaged weights."
    )


def fail_non_finite_requests(scheduler: "Scheduler", output: "ModelRunnerOutput") -> None:
    """Fail each flagged request, and remove its results from the step's output."""
    unloaded = getattr(output.kv_connector_output, "invalid_block_ids", None) or set()
    counts = output.num_nans_in_logits or {}
    flagged = {
        request_id: request
        for request_id, count in counts.items()
        if count and (request := unfinished_request(scheduler, request_id))
        # One that read another's wrong blocks is being computed again, and will show then.
        if not is_output_dropped(request)
    }
    if isinstance(counts, NonFiniteReport):
        # A request that has hit those blocks since read what overflowed. On a chip that saturates
        # it looks sound, and it may be, if the overflow came after its prefix.
        overflowed = {request_id for request_id in flagged if counts[request_id] > 0}
        recompute_readers(scheduler, counts.written_blocks, spared=overflowed)
    for request_id, request in flagged.items():
        count = counts[request_id]
        if unloaded & blocks_of(scheduler, request):
            continue  # it ran on blocks that did not arrive, and will be recomputed
        request.num_nans_in_logits = output.num_nans_in_logits[request_id] = max(count, 0)
        if output.pooler_output:
            output.pooler_output[output.req_ids.index(request_id)] = None
        else:
            output.sampled_token_ids[output.req_ids.index(request_id)] = []
        output.prompt_logprobs_dict.pop(request_id, None)
        output.prompt_token_id_logprobs_dict.pop(request_id, None)
        if count < 0:
            error = Failure(count).error(request.sampling_params)
        else:
            # A NaN spreads to the earlier tokens of its chunk, whose blocks others could hit.
            invalidate(scheduler, block_use(scheduler, request).held())
            message = describe_non_finite(scheduler.vllm_config.model_config.dtype)
            error = RequestError("non_finite_logits", message)
        logger.error("Request %s failed. %s", request_id, error.message)
        fail_request(scheduler, request_id, error)
