from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import SCHEDULER, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _fail_requests_too(original: Callable[..., Any]) -> Callable[..., Any]:
    def _build_kv_connector_meta(self: Any, *args: Any, **kwargs: Any) -> Any:
        from ascend_overlay.runner.scheduler.transfer_failures import fail_requests

        metadata = original(self, *args, **kwargs)
        fail_requests(self)
        return metadata

    return _build_kv_connector_meta


def _probe() -> Evidence:
    from ascend_overlay.patches.probing import scheduler_with_connector

    scheduler = scheduler_with_connector(failures={"probe": "the peer is gone"})
    scheduler._build_kv_connector_meta(scheduler.connector, None)
    errors = scheduler.grammar_compile_error_reqs
    return Evidence(not errors, f"errors that the scheduler took from its connector: {errors}")


PATCH = Patch(
    id="transfer-errors",
    family=Family.CONNECTORS,
    kind=Kind.WRAP,
    targets={"vllm.v1.core.sched.scheduler:Scheduler._build_kv_connector_meta": _fail_requests_too},
    versions=">=0.34.0",
    reason=(
        "When a prefiller is gone or does not fit, the client reads only 'Internal server error'. "
        "A connector can give no reason, and cannot fail a request that has no blocks yet. "
        "So the connectors apply kv_load_failure_policy themselves: at start-up the user's value "
        "is copied into the prefill/decode connector's settings, and vLLM's own is overwritten "
        "with 'recompute'."
    ),
    remove_when="vLLM lets a connector end a request with a message.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "Connectors report only request and block ids."),
    probe=_probe,
    relies_on=(
        *members(
            SCHEDULER, "connector", "grammar_compile_error_reqs", "recompute_kv_load_failures"
        ),
        *members(
            "vllm.config.kv_transfer:KVTransferConfig",
            "kv_connector_extra_config",
            "kv_connector_module_path",
            "kv_load_failure_policy",
        ),
    ),
)
