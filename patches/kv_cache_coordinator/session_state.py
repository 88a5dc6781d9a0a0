from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import REQUEST, SCHEDULER, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _recompute_a_state_that_ran_on(original: Callable[..., bool]) -> Callable[..., bool]:
    def _handle_stopped_request(self: Any, request: Any) -> bool:
        is_finished = original(self, request)
        may_have_run_on = request.num_in_flight_tokens or self.num_spec_tokens
        if not is_finished and may_have_run_on and self.has_mamba_layers:
            from ascend_overlay.runner.scheduler.internals import discard_cache

            discard_cache(self, request)
        return is_finished

    return _handle_stopped_request


def _probe() -> Evidence:
    from vllm import SamplingParams
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request

    from ascend_overlay.patches.probing import tiny_scheduler

    scheduler = tiny_scheduler(is_async=True)
    scheduler.has_mamba_layers = True
    params = SamplingParams(max_tokens=8, stop_token_ids=[4])
    session = Request("probe", [1, 2, 3], params, None, resumable=True)
    scheduler.add_request(session)
    steps = scheduler.schedule(), scheduler.schedule()
    ran = sum(step.total_num_scheduled_tokens for step in steps)
    scheduler.update_from_output(steps[0], ModelRunnerOutput(["probe"], [[4]]))
    kept = session.num_computed_tokens
    return Evidence(0 < kept < ran, f"a state that has taken {ran} tokens is resumed at {kept}")


PATCH = Patch(
    id="session-state",
    family=Family.KV_CACHE_COORDINATOR,
    kind=Kind.WRAP,
    targets={f"{SCHEDULER}._handle_stopped_request": _recompute_a_state_that_ran_on},
    versions=">=0.34.0",
    reason=(
        "With streaming input and asynchronous scheduling, a recurrent model gives wrong text "
        "after a turn that ends on a stop token. The step in flight adds that token to the state, "
        "and vLLM resumes as if it had not. Drafts do the same. The patch has the session "
        "computed again."
    ),
    remove_when="vLLM rolls a session's recurrent state back, or schedules no step ahead for it.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "Keys and values are simply overwritten."),
    probe=_probe,
    relies_on=(
        *members(SCHEDULER, "_free_request_blocks", "has_mamba_layers", "num_spec_tokens"),
        *members(REQUEST, "num_computed_tokens", "num_in_flight_tokens"),
    ),
)
