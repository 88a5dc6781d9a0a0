from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import REQUEST, SCHEDULER
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _stop_at_checkpoints(original: Callable[..., int]) -> Callable[..., int]:
    def _mamba_block_aligned_split(
        self: Any,
        request: Any,
        num_new_tokens: int,
        num_new_local_computed_tokens: int = 0,
        num_external_computed_tokens: int = 0,
    ) -> int:
        hits = num_new_local_computed_tokens, num_external_computed_tokens
        if self.connector is not None:
            from ascend_overlay.connectors.base import until_next_checkpoint

            start = request.num_computed_tokens + sum(hits)
            num_new_tokens = until_next_checkpoint(self.connector, start, num_new_tokens)
        return original(self, request, num_new_tokens, *hits)

    return _mamba_block_aligned_split


def _probe() -> Evidence:
    from ascend_overlay.patches.cache_probing import request
    from ascend_overlay.patches.probing import scheduler_with_connector

    scheduler = scheduler_with_connector(state_interval=16)
    tokens = scheduler._mamba_block_aligned_split(request("probe", 60), 60)
    return Evidence(
        tokens > 16, f"a connector wants a state at token 16; the step ends at {tokens}"
    )


PATCH = Patch(
    id="state-checkpoints",
    family=Family.CONNECTORS,
    kind=Kind.WRAP,
    targets={
        "vllm.v1.core.sched.scheduler:Scheduler._mamba_block_aligned_split": _stop_at_checkpoints
    },
    versions=">=0.34.0",
    reason=(
        "With a recurrent model, a prompt that shares only its first part with another misses the "
        "pool. A state exists only where a step ends, and one step may cover the whole prompt."
    ),
    remove_when="vLLM lets a connector say where prefill steps must end.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM stops only for its own prefix cache."),
    probe=_probe,
    relies_on=(f"{SCHEDULER}.connector", f"{REQUEST}.num_computed_tokens"),
    indispensable=False,
)
