from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _receive(original: Callable[..., Any]) -> Callable[..., Any]:
    @contextmanager
    def launch_core_engines(*args: Any, **kwargs: Any) -> Iterator[Any]:
        from ascend_overlay.refusal_relay import receiving

        with receiving(), original(*args, **kwargs) as launch:
            yield launch

    return launch_core_engines


def _send(original: Callable[..., None]) -> Callable[..., None]:
    def __init__(*args: Any, **kwargs: Any) -> None:
        from ascend_overlay.refusal_relay import sending

        with sending():
            original(*args, **kwargs)

    return __init__


def _refuse_small_cache(original: Callable[..., None]) -> Callable[..., None]:
    def _check_enough_kv_cache_memory(*args: Any, **kwargs: Any) -> None:
        from ascend_overlay.runner.out_of_memory import SmallCacheError

        try:
            original(*args, **kwargs)
        except ValueError as error:
            raise SmallCacheError(str(error)) from None

    return _check_enough_kv_cache_memory


def _advise_on_small_cache(original: Callable[..., Any]) -> Callable[..., Any]:
    def _initialize_kv_caches(self: Any, vllm_config: Any) -> Any:
        from ascend_overlay.devices.selection import current_device
        from ascend_overlay.runner.out_of_memory import SmallCacheError, small_cache_error

        try:
            return original(self, vllm_config)
        except SmallCacheError as error:
            rooms = self.collective_rpc("cache_room")
            raise small_cache_error(vllm_config, current_device(), rooms, str(error)) from None

    return _initialize_kv_caches


def _probe() -> Evidence:
    from vllm.v1.engine.utils import EngineZmqAddresses, launch_core_engines

    from ascend_overlay.patches.probing import RefusingExecutor, tiny_config

    config = tiny_config()
    try:
        with launch_core_engines(config, RefusingExecutor, False, EngineZmqAddresses([], [])):
            pass
    except (RuntimeError, OverlayError) as error:
        return Evidence(RefusingExecutor.REASON not in str(error), f"the caller gets {error!r}")
    raise RuntimeError("The engine started on an executor that refuses to.")


PATCH = Patch(
    id="startup-refusals",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        "vllm.v1.engine.utils:launch_core_engines": _receive,
        "vllm.v1.engine.core:EngineCoreProc.__init__": _send,
        "vllm.v1.engine.core:EngineCore._initialize_kv_caches": _advise_on_small_cache,
        "vllm.v1.core.kv_cache_planning:_check_enough_kv_cache_memory": _refuse_small_cache,
    },
    versions=">=0.34.0",
    reason=(
        "A refusal that only the worker can make, such as too little memory, is buried under three "
        "tracebacks, and the caller learns only 'Engine core initialization failed'."
    ),
    remove_when="vLLM passes an engine's start-up error on to the front end.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM points to the log for the cause."),
    probe=_probe,
    indispensable=False,
)
