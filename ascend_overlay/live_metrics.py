"""Publishes, on /metrics, what a running server uses of the overlay."""

from functools import cache

from prometheus_client import Gauge

from ascend_overlay import __version__
from ascend_overlay.activation import active_overlay
from ascend_overlay.devices.selection import current_selection
from ascend_overlay.patching.record import Kind


@cache  # a name can be registered only once
def publish() -> None:
    overlay = active_overlay()
    selection = current_selection()
    running = {"version": __version__, "vllm": overlay.admission.version}
    running |= {"device": selection.choice, "chip": selection.device.name}
    _info("ascend_overlay_info", "The overlay that this server runs.", [running])

    # This process imports only some of the targets. But no worker starts until it has applied all
    # that were chosen here, except those that wait for something to be loaded.
    patcher = overlay.patcher
    applied = [p for p in patcher.patches if p.kind is not Kind.PRECEDE or p in patcher.applied()]
    series = [{"id": p.id, "family": str(p.family), "package": p.package} for p in applied]
    _info("ascend_overlay_patch_info", "A patch that this server has applied.", series)


def _info(name: str, meaning: str, series: list[dict[str, str]]) -> None:
    # Not prometheus_client's Info, which several API servers cannot share.
    gauge = Gauge(name, meaning, list(series[0]), multiprocess_mode="mostrecent")
    for labels in series:
        gauge.labels(**labels).set(1)
