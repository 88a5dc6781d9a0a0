"""Publishes, on /metrics, what a running server uses of the overlay."""

from functools import cache
from typing import NamedTuple

import msgspec
from prometheus_client import Gauge

from ascend_overlay import __version__
from ascend_overlay.activation import active_overlay
from ascend_overlay.devices.selection import current_selection
from ascend_overlay.devices.verification.confirm import Choice
from ascend_overlay.patching.record import Kind

ENGINE_LABELS = ("model_name", "engine")  # as on vLLM's own metrics
REPLAYED, EAGER = "FULL", "NONE"  # vLLM's names for a step's `runtime_mode`


class WorkerReport(NamedTuple):
    """Says what one worker has chosen at start-up."""

    kernels: list[Choice]
    max_replayed_requests: int


class _ReadyResponse(msgspec.Struct):
    """Holds our part of an engine's first message: its index, and a report for each rank."""

    ascend_overlay: tuple[int, list[WorkerReport]]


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


def publish_workers(model_name: str, ready_response: bytes) -> None:
    """Publish the choices of one engine's workers. Every API server gets the same message."""
    engine, reports = msgspec.msgpack.decode(ready_response, type=_ReadyResponse).ascend_overlay
    kernels, replayed = _worker_gauges()
    for rank, report in enumerate(reports):
        worker = model_name, engine, rank
        replayed.labels(*worker).set(report.max_replayed_requests)
        for role, name, is_fallback in report.kernels:
            kernels.labels(*worker, role, name, str(is_fallback).lower()).set(1)


@cache
def _worker_gauges() -> tuple[Gauge, Gauge]:
    labels = [*ENGINE_LABELS, "worker"]
    kernels = Gauge(
        "ascend_overlay_kernel_info",
        "A kernel that a worker has chosen. It is a fallback if a better one failed its trial.",
        [*labels, "role", "kernel", "fallback"],
        multiprocess_mode="mostrecent",
    )
    replayed = Gauge(
        "ascend_overlay_max_replayed_requests",
        "The most requests in a decode step that a worker can replay, or 0 if it replays none.",
        labels,
        multiprocess_mode="mostrecent",
    )
    return kernels, replayed


def _info(name: str, meaning: str, series: list[dict[str, str]]) -> None:
    # Not prometheus_client's Info, which several API servers cannot share.
    gauge = Gauge(name, meaning, list(series[0]), multiprocess_mode="mostrecent")
    for labels in series:
        gauge.labels(**labels).set(1)
