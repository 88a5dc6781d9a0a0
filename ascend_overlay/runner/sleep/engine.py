"""Keeps the engine's scheduler in step with workers that have built a new, empty KV cache.

A trainer's worker extension may reload weights within any `collective_rpc`, so each one asks.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.v1.serial_utils import run_method

from ascend_overlay.errors import OverlayError

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore


class _Reply(NamedTuple):
    result: object
    refusal: OverlayError | None
    has_new_cache: bool


def call_workers(engine: "EngineCore", call: Callable[..., list[_Reply]], method: Any) -> list[Any]:
    """Run `method` on every worker through `call`, and forget the cached blocks if they are gone.

    A refusal travels as a result. vLLM reads no reply after the first failure, and would take
    those that are left for the answers to later calls.
    """
    replies = call(partial(_reply, method))
    if any(reply.has_new_cache for reply in replies):
        _forget_blocks(engine)
    for reply in replies:
        if reply.refusal:
            raise reply.refusal
    return [reply.result for reply in replies]


def _forget_blocks(engine: "EngineCore") -> None:
    """Have running requests computed again, empty the caches, and let the workers serve."""
    engine.reset_prefix_cache(reset_running_requests=True)
    engine.reset_encoder_cache()
    engine.model_executor.collective_rpc("confirm_empty_cache")


def prepare_to_resume(engine: "EngineCore") -> None:
    """Forget the blocks if the workers have just woken up, or raise if they still sleep."""
    if engine.model_executor.is_sleeping:
        raise OverlayError("The engine is asleep. Call wake_up, which also resumes it.")
    engine.collective_rpc("synchronize_device")  # as any call, it asks whether the cache is new


def _reply(method: Any, worker: Any, /, *args: Any, **kwargs: Any) -> _Reply:
    try:
        result, refusal = run_method(worker, method, args, kwargs), None
    except OverlayError as error:
        result, refusal = None, error
    return _Reply(result, refusal, getattr(worker, "has_new_cache", False))
