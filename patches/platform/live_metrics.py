from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _publish_first(original: Callable[[], Any]) -> Callable[[], Any]:
    def get_prometheus_registry() -> Any:
        from ascend_overlay.live_metrics import publish

        publish()
        return original()

    return get_prometheus_registry


def _probe() -> Evidence:
    from vllm.v1.metrics.prometheus import get_prometheus_registry

    names = [metric.name for metric in get_prometheus_registry().collect()]
    ours = [name for name in names if name.startswith("ascend_overlay")]
    return Evidence(not ours, f"of {len(names)} metrics, these describe the overlay: {ours}")


# Not a stat logger plugin: with one of those, vLLM ignores --disable-log-stats.
PATCH = Patch(
    id="live-metrics",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={"vllm.v1.metrics.prometheus:get_prometheus_registry": _publish_first},
    versions=">=0.34.0",
    reason="Only the start-up log would say which overlay, device and patches a server runs.",
    remove_when="A platform can add to /metrics without switching on statistics for every step.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM's hook is meant for per-step statistics."),
    probe=_probe,
    indispensable=False,
)
