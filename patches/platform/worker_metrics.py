from collections.abc import Callable
from dataclasses import fields
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_ENGINE = "vllm.v1.engine.core:EngineCoreProc"


def _send_reports(original: Callable[..., Any]) -> Callable[..., Any]:
    def _make_ready_response(self: Any) -> dict[str, object]:
        # The engine's main thread waits for this answer, so nothing else uses the executor.
        reports = self.engine_index, self.collective_rpc("ascend_overlay_report")
        # A dict is encoded as the dataclass is, and vLLM's decoder passes over the further key.
        response = original(self)
        own = {each.name: getattr(response, each.name) for each in fields(response)}
        return own | {"ascend_overlay": reports}

    return _make_ready_response


def _publish_reports(original: Callable[..., None]) -> Callable[..., None]:
    def _apply_ready_response(self: Any, payload: bytes) -> None:
        from ascend_overlay.live_metrics import publish_workers

        original(self, payload)
        if payload:
            publish_workers(self.vllm_config.model_config.served_model_name, payload)

    return _apply_ready_response


def _probe() -> Evidence:
    from unittest import mock

    from vllm.v1.engine.core import EngineCoreProc

    from ascend_overlay.patches.probing import tiny_config

    engine = mock.MagicMock(vllm_config=tiny_config())
    EngineCoreProc._make_ready_response(engine)
    asked = engine.collective_rpc.call_count
    return Evidence(not asked, f"questions to the workers, as an engine reports ready: {asked}")


PATCH = Patch(
    id="worker-metrics",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        f"{_ENGINE}._make_ready_response": _send_reports,
        "vllm.v1.engine.core_client:MPClient._apply_ready_response": _publish_reports,
    },
    versions=">=0.34.0",
    reason=(
        "A worker that has fallen back to a slow kernel, or has no graphs, would say so only in "
        "its start-up log. The patch adds each worker's choices to the message with which an "
        "engine tells every API server that it is ready, and puts them on /metrics."
    ),
    remove_when="A platform can add to an engine's ready response.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "The response has only vLLM's own fields."),
    probe=_probe,
    relies_on=(f"{_ENGINE}.engine_index", "vllm.v1.engine.core:EngineCore.collective_rpc"),
    indispensable=False,
)
