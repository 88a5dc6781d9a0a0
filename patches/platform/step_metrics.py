from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ascend_overlay.patches.vllm_classes import MODEL_RUNNER_OUTPUT, members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_MANAGER = "vllm.v1.metrics.loggers:StatLoggerManager"


def _add_fields(original: Any) -> type:
    @dataclass(frozen=True, slots=True)
    class CUDAGraphStat(original):
        # Not compared, as --cudagraph-metrics has a row for each distinct record.
        has_prefill: bool = field(default=False, compare=False)
        num_host_requests: int = field(default=0, compare=False)
        card_samples: bool = field(default=False, compare=False)

    # A worker's output is pickled, which finds a class by its name.
    CUDAGraphStat.__module__, CUDAGraphStat.__qualname__ = original.__module__, original.__name__
    return CUDAGraphStat


def _add_logger(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(self: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        from ascend_overlay.step_logger import StepLogger

        original(self, vllm_config, *args, **kwargs)
        self.stat_loggers.append(StepLogger(vllm_config, self.engine_indexes))

    return __init__


def _probe() -> Evidence:
    from prometheus_client import REGISTRY
    from vllm.compilation.cuda_graph import CUDAGraphStat
    from vllm.v1.metrics.loggers import StatLoggerManager
    from vllm.v1.metrics.stats import SchedulerStats

    from ascend_overlay.patches.probing import tiny_config

    def count() -> float:
        samples = (sample for metric in REGISTRY.collect() for sample in metric.samples)
        return sum(sample.value for sample in samples if sample.name.endswith("steps_total"))

    manager = StatLoggerManager(tiny_config(), enable_default_loggers=False)
    before = count()
    manager.record(SchedulerStats(cudagraph_stats=CUDAGraphStat(1, 1, 0, "FULL")), None)
    return Evidence(count() == before, f"one replayed step is counted as {count() - before:g}")


# Not a stat logger plugin: with one of those, vLLM ignores --disable-log-stats.
PATCH = Patch(
    id="step-metrics",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        "vllm.compilation.cuda_graph:CUDAGraphStat": _add_fields,
        f"{_MANAGER}.__init__": _add_logger,
    },
    versions=">=0.34.0",
    reason=(
        "Nothing on /metrics would show that decode steps run eagerly, or that the host samples. "
        "The patch adds three fields to the record of a step that vLLM already takes from the "
        "runner to the front end, and a stat logger that counts them."
    ),
    remove_when="A platform can add to a step's statistics, and they obey --disable-log-stats.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM only logs a table of its graphs' use."),
    probe=_probe,
    relies_on=(
        *members(_MANAGER, "engine_indexes", "stat_loggers"),
        f"{MODEL_RUNNER_OUTPUT}.cudagraph_stats",
        "vllm.v1.metrics.stats:SchedulerStats.cudagraph_stats",
        "vllm.v1.worker.cpu.states:CPURequestState.prompt_len",
    ),
    indispensable=False,
)
