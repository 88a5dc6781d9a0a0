"""Keeps the engine's scheduler in step with workers that have built a new, empty KV cache.

A trainer's worker extension may reload weights within any `collective_rpc`, so each one asks.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.v1.serial_utils import run_method

from ascend_overlay.errors import OverlayError

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

_POLL_SECONDS = 0.001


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
    # The model's digest travels in this. vLLM repeats it for `kv_cache`, which may wake first.
    engine._set_kv_connector_handshake_metadata()
    engine.model_executor.collective_rpc("confirm_empty_cache")


def prepare_to_resume(engine: "EngineCore") -> None:
    """Forget the blocks if the workers have just woken up, or raise if they still sleep."""
    if engine.model_executor.is_sleeping:
        raise OverlayError("The engine is asleep. Call wake_up, which also resumes it.")
    engine.collective_rpc("synchronize_device")  # as any call, it asks whether the cache is new


def finish_transfers(engine: "EngineCore") -> None:
    """Step a paused engine in the caller's process until no step or transfer holds a block.

    Nobody reads outputs meanwhile, so the caller's next steps return them.
    """
    unread = []
    while engine.scheduler.has_requests() or engine.batch_queue:
        outputs, has_run = engine.step_fn()
        engine.post_step(has_run)
        if outputs and any(each.outputs for each in outputs.values()):
            unread.append(outputs)
        time.sleep(_POLL_SECONDS)
    step = engine.step_fn

    def next_unread() -> tuple[Any, bool]:
        if len(unread) == 1:
            engine.step_fn = step
        return unread.pop(0), False

    if unread:
        engine.step_fn = next_unread


def _reply(method: Any, worker: Any, /, *args: Any, **kwargs: Any) -> _Reply:
    try:
        result, refusal = run_method(worker, method, args, kwargs), None
    except OverlayError as error:
        result, refusal = None, error
    return _Reply(result, refusal, getattr(worker, "has_new_cache", False))
