from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _fail_open_requests(original: Callable[..., None]) -> Callable[..., None]:
    def shutdown(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        handler = getattr(self, "output_handler", None)
        # The garbage collector calls this too, at a time when imports may no longer work.
        if handler is None or handler.get_loop().is_closed():
            return
        from vllm.exceptions import RetryableRequestError

        error = RetryableRequestError("The server shut down during the request. Send it again.")
        handler.get_loop().call_soon_threadsafe(self.output_processor.propagate_error, error)

    return shutdown


def _probe() -> Evidence:
    import asyncio
    from types import SimpleNamespace

    from vllm.v1.engine.async_llm import AsyncLLM

    errors: list[Exception] = []

    async def stop() -> None:
        engine = SimpleNamespace(
            engine_core=SimpleNamespace(
                get_output_async=asyncio.Event().wait, shutdown=lambda timeout: None
            ),
            renderer=SimpleNamespace(mm_processor_cache=None, shutdown=lambda: None),
            output_processor=SimpleNamespace(propagate_error=errors.append),
            **dict.fromkeys(("output_handler", "logger_manager", "collect_stats", "log_stats")),
        )
        AsyncLLM._run_output_handler(engine)
        await asyncio.sleep(0)
        AsyncLLM.shutdown(engine)
        await asyncio.wait([engine.output_handler])

    asyncio.run(stop())
    return Evidence(not errors, f"errors that open requests got at shutdown: {len(errors)}")


PATCH = Patch(
    id="shutdown-errors",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={"vllm.v1.engine.async_llm:AsyncLLM.shutdown": _fail_open_requests},
    versions=">=0.34.0",
    reason=(
        "After SIGTERM, a request that outlasts --shutdown-timeout gets no more output and no "
        "error, and the server does not exit until its client leaves. vLLM cancels the task that "
        "would report the engine's end."
    ),
    remove_when="AsyncLLM.shutdown ends the requests that are still open.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "0.35.0 ends them only if the engine crashes."),
    probe=_probe,
    indispensable=False,
)
