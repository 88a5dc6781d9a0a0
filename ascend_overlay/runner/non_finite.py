"""Fails, in the scheduler, each request that the runner found non-finite logits for."""

from collections import Counter
from typing import Any

import torch
from vllm.outputs import RequestError

from ascend_overlay.runner.log import logger


def describe_non_finite(dtype: torch.dtype) -> str:
    if dtype == torch.float16:
        return (
            "The model's outputs are not finite, most likely from float16 overflow: a value "
            "passed 65504. This input needs bfloat16 or float32, on a device that has them."
        )
    return (
        f"The model's outputs are not finite in {dtype}, so this is no float16 overflow. "
        "Check the checkpoint for damaged weights."
    )


def fail_non_finite_requests(scheduler: Any, output: Any) -> None:
    spoiled: Counter[int] = Counter()
    for request_id, count in (output.num_nans_in_logits or {}).items():
        request = scheduler.requests.get(request_id)
        if not count or request is None or request.is_finished():
            continue
        request.num_nans_in_logits = count
        if output.pooler_output:
            output.pooler_output[output.req_ids.index(request_id)] = None
        else:
            output.sampled_token_ids[output.req_ids.index(request_id)] = []
        output.prompt_logprobs_dict.pop(request_id, None)
        output.prompt_token_id_logprobs_dict.pop(request_id, None)
        for blocks in scheduler.kv_cache_manager.get_block_ids(request_id):
            spoiled.update(blocks)
        message = describe_non_finite(scheduler.vllm_config.model_config.dtype)
        logger.error("Request %s failed. %s", request_id, message)
        # Despite its name, this is the scheduler's one way to end a request with a message.
        scheduler.grammar_compile_error_reqs[request_id] = RequestError(
            "non_finite_logits", message
        )
    if spoiled:  # an encoder has no blocks
        _scrub(scheduler, spoiled)


def _scrub(scheduler: Any, spoiled: Counter[int]) -> None:
    """`spoiled` has the number of failed requests that hold each block."""
    manager = scheduler.kv_cache_manager
    # A NaN spreads to the earlier tokens of its chunk, whose blocks others could hit.
    manager.evict_blocks(set(spoiled))
    # A kernel that loads whole blocks would pass it on to their next owner, masked or not.
    blocks = manager.block_pool.blocks
    unshared = [n for n, holders in spoiled.items() if blocks[n].ref_cnt == holders]
    manager.coordinator.single_type_managers[0].new_block_ids += unshared
    scheduler.needs_kv_cache_zeroing = True  # it only lets the list through
