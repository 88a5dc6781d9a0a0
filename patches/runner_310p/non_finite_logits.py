from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import (
    BLOCK_INVALIDATION,
    MODEL_RUNNER_OUTPUT,
    REQUEST,
    SCHEDULER,
    members,
)
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _fail_requests_first(original: Callable[..., Any]) -> Callable[..., Any]:
    def update_from_output(self: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
        from ascend_overlay.runner.scheduler import invalid_blocks

        invalid_blocks.recompute_late_readers(self)
        if model_runner_output.num_nans_in_logits:
            from ascend_overlay.runner.scheduler.non_finite import fail_non_finite_requests

            fail_non_finite_requests(self, model_runner_output)
        _mark_padding_among_drafts(scheduler_output, model_runner_output)
        outputs = original(self, scheduler_output, model_runner_output)
        invalid_blocks.after_output(self)
        for each in outputs.values():
            _count_only_real_drafts(each.scheduler_stats)
        return outputs

    return update_from_output


def _mark_padding_among_drafts(step: Any, output: Any) -> None:
    """Give vLLM 0.34's metrics the counts of real drafts, which later ones read from the output."""
    counts = getattr(output, "num_drafted_tokens_per_req", None)
    if counts and hasattr(step, "num_invalid_spec_tokens"):
        scheduled = step.scheduled_spec_decode_tokens
        pairs = zip(output.req_ids, counts, strict=True)
        step.num_invalid_spec_tokens = {x: len(scheduled.get(x, ())) - count for x, count in pairs}


def _count_only_real_drafts(stats: Any) -> None:
    """Leave requests that had only padding out of `num_drafts`, the acceptance length's divisor."""
    if stats is not None and (drafts := stats.spec_decoding_stats) is not None:
        drafts.num_drafts = drafts.num_draft_tokens_per_pos[0]
        if not drafts.num_drafts:  # vLLM's log would divide by it
            stats.spec_decoding_stats = None


def _note_release(original: Callable[..., None]) -> Callable[..., None]:
    def _free_request_blocks(self: Any, request: Any) -> None:
        from ascend_overlay.runner.scheduler.invalid_blocks import note_release

        note_release(self, request)
        original(self, request)

    return _free_request_blocks


def _note_copies(original: Callable[..., Any]) -> Callable[..., Any]:
    def schedule(self: Any, *args: Any, **kwargs: Any) -> Any:
        step = original(self, *args, **kwargs)
        if step.kv_cache_block_copies:
            from ascend_overlay.runner.scheduler.invalid_blocks import note_copies

            note_copies(self, step.kv_cache_block_copies)
        return step

    return schedule


def _probe() -> Evidence:
    from vllm import SamplingParams
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

    from ascend_overlay.patches.probing import tiny_scheduler

    scheduler = tiny_scheduler()
    request = Request("probe", [1, 2, 3], SamplingParams(max_tokens=8), None)
    scheduler.add_request(request)
    output = ModelRunnerOutput(["probe"], [[4]], num_nans_in_logits={"probe": 1})
    scheduler.update_from_output(scheduler.schedule(), output)
    return Evidence(not request.is_finished(), f"after NaN logits the request is {request.status}")


PATCH = Patch(
    id="non-finite-logits",
    family=Family.RUNNER_310P,
    kind=Kind.WRAP,
    targets={
        f"{SCHEDULER}.update_from_output": _fail_requests_first,
        f"{SCHEDULER}._free_request_blocks": _note_release,
        f"{SCHEDULER}.schedule": _note_copies,
    },
    versions=">=0.34.0",
    reason=(
        "After a float16 overflow the request goes on with wrong text and no error, and its "
        "blocks stay in the prefix cache. vLLM can only count NaNs or stop the whole engine. "
        "A request whose parameters bar every token is ended in the same way, or would get token 0."
        " The same wrapper keeps padding out of the metrics of speculative decoding."
    ),
    remove_when="vLLM's scheduler fails a request whose logits are not finite.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM treats NaN logits as a metric."),
    probe=_probe,
    relies_on=(
        *BLOCK_INVALIDATION,
        *members(SCHEDULER, "grammar_compile_error_reqs", "requests"),
        f"{REQUEST}.num_nans_in_logits",
        *members(
            MODEL_RUNNER_OUTPUT,
            "kv_connector_output",
            "num_nans_in_logits",
            "pooler_output",
            "prompt_logprobs_dict",
            "prompt_token_id_logprobs_dict",
            "req_ids",
            "sampled_token_ids",
        ),
        "vllm.v1.core.kv_cache_utils:KVCacheBlockCopy",
        "vllm.v1.core.sched.output:SchedulerOutput.kv_cache_block_copies",
        "vllm.v1.metrics.stats:SchedulerStats.spec_decoding_stats",
        "vllm.v1.outputs:KVConnectorOutput.invalid_block_ids",
        *members(
            "vllm.v1.spec_decode.metrics:SpecDecodingStats",
            "num_draft_tokens_per_pos",
            "num_drafts",
        ),
    ),
)
