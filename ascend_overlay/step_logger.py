"""Counts each engine's steps on /metrics, in the front end."""

from functools import cache
from itertools import product

from prometheus_client import Counter
from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import AggregateStatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats

from ascend_overlay.live_metrics import EAGER, ENGINE_LABELS, REPLAYED

_MODES = {REPLAYED: "replayed", EAGER: "eager"}
_PHASES = {True: "prefill", False: "decode"}  # by `has_prefill`
_CAUSES = {True: "request", False: "server"}  # by `card_samples`


class StepLogger(AggregateStatLoggerBase):
    """Counts the records of `runner.metrics.step_stat`. Each goes to one API server alone."""

    def __init__(self, vllm_config: VllmConfig, engine_indexes: list[int]) -> None:
        model, (steps, on_host) = vllm_config.model_config.served_model_name, _counters()
        # Every series starts at 0, so that an alert sees its first increase.
        self._steps = {
            (engine, mode, phase): steps.labels(model, engine, _MODES[mode], _PHASES[phase])
            for engine, mode, phase in product(engine_indexes, _MODES, _PHASES)
        }
        self._on_host = {
            (engine, cause): on_host.labels(model, engine, _CAUSES[cause])
            for engine, cause in product(engine_indexes, _CAUSES)
        }

    def record(
        self,
        scheduler_stats: SchedulerStats | None,
        iteration_stats: object,
        mm_cache_stats: object = None,
        engine_idx: int = 0,
    ) -> None:
        if scheduler_stats is None or (step := scheduler_stats.cudagraph_stats) is None:
            return
        self._steps[engine_idx, step.runtime_mode, step.has_prefill].inc()
        if step.num_host_requests:
            self._on_host[engine_idx, step.card_samples].inc(step.num_host_requests)

    def log_engine_initialized(self) -> None:
        """Do nothing, as `live_metrics` publishes what start-up has chosen."""


@cache  # a name can be registered only once
def _counters() -> tuple[Counter, Counter]:
    steps = Counter(
        "ascend_overlay_steps",
        "Steps of the model, replayed from a graph or run eagerly.",
        [*ENGINE_LABELS, "mode", "phase"],
    )
    on_host = Counter(
        "ascend_overlay_host_sampled_requests",
        "Requests whose tokens are sampled on the host, and not on a card.",
        [*ENGINE_LABELS, "cause"],
    )
    return steps, on_host
