from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import BLOCK_INVALIDATION
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _start_over(original: Callable[..., set[str]]) -> Callable[..., set[str]]:
    def _handle_invalid_blocks(
        self: Any, invalid_block_ids: set[int], num_scheduled_tokens: dict[str, int]
    ) -> set[str]:
        from ascend_overlay.runner.scheduler.transfer_failures import start_over

        return start_over(self, invalid_block_ids)

    return _handle_invalid_blocks


def _probe() -> Evidence:
    from ascend_overlay.patches.probing import tiny_scheduler

    scheduler = tiny_scheduler()
    scheduler.kv_cache_config.kv_cache_groups *= 2
    try:
        scheduler._handle_invalid_blocks({1}, {})
    except RuntimeError as error:
        return Evidence(True, f"with two cache groups, a failed load raises {error!r}")
    return Evidence(False, "with two cache groups, a failed load is handled")


PATCH = Patch(
    id="failed-load-recovery",
    family=Family.CONNECTORS,
    kind=Kind.REPLACE,
    targets={"vllm.v1.core.sched.scheduler:Scheduler._handle_invalid_blocks": _start_over},
    versions=">=0.34.0",
    reason=(
        "With a sliding-window or recurrent model, an object that is evicted from the pool during "
        "a step's load kills the engine."
    ),
    remove_when="vLLM recomputes after a failed synchronous load, with any number of cache groups.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM recovers only asynchronous loads there."),
    probe=_probe,
    relies_on=BLOCK_INVALIDATION,
)
