from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_ENGINE = "vllm.v1.engine.core:EngineCore"


def _ask_for_new_cache(original: Callable[..., Any]) -> Callable[..., Any]:
    # vLLM converts a client's arguments by this signature.
    def collective_rpc(
        self: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        from ascend_overlay.runner.sleep.engine import call_workers

        return call_workers(self, lambda sent: original(self, sent, timeout, args, kwargs), method)

    return collective_rpc


def _forget_blocks_first(original: Callable[..., None]) -> Callable[..., None]:
    def resume_scheduler(self: Any) -> None:
        from ascend_overlay.runner.sleep.engine import prepare_to_resume

        prepare_to_resume(self)
        original(self)

    return resume_scheduler


def _finish_transfers_first(original: Callable[..., Any]) -> Callable[..., Any]:
    # An engine with a process of its own overrides this method, and waits until it is idle.
    def pause_scheduler(
        self: Any, mode: str = "abort", clear_cache: bool = True, *args: Any, **kwargs: Any
    ) -> Any:
        from ascend_overlay.runner.sleep.engine import finish_transfers

        if clear_cache:
            original(self, mode, clear_cache=False)
            finish_transfers(self)
        return original(self, mode, clear_cache, *args, **kwargs)

    return pause_scheduler


def _probe() -> Evidence:
    from unittest.mock import Mock

    from vllm.v1.engine.core import EngineCore

    engine = Mock()
    engine.model_executor.collective_rpc.return_value = [Mock(refusal=None)]
    EngineCore.collective_rpc(engine, "reload_weights")
    resets = engine.reset_prefix_cache.call_count + engine._reset_caches.call_count
    return Evidence(not resets, f"resets of the prefix cache after reload_weights: {resets}")


PATCH = Patch(
    id="new-weights",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        f"{_ENGINE}.collective_rpc": _ask_for_new_cache,
        f"{_ENGINE}.pause_scheduler": _finish_transfers_first,
        f"{_ENGINE}.resume_scheduler": _forget_blocks_first,
    },
    versions=">=0.34.0",
    reason=(
        "After reload_weights, prompts hit blocks that the old weights computed, and running "
        "requests go on from theirs. With several workers, a refused call also leaves replies "
        "unread, which later calls take for their own. In the caller's process, an engine cannot "
        "sleep while a KV connector still saves blocks."
    ),
    remove_when=(
        "vLLM's engine resets its caches when a worker has taken new weights, and waits for its "
        "connector before every sleep."
    ),
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM leaves the reset to the caller."),
    probe=_probe,
    relies_on=(
        *members(_ENGINE, "model_executor", "reset_encoder_cache", "reset_prefix_cache"),
        *members(_ENGINE, "_set_kv_connector_handshake_metadata", "scheduler"),
        *members(_ENGINE, "batch_queue", "post_step", "step_fn"),
        "vllm.v1.executor.abstract:Executor.is_sleeping",
    ),
)
