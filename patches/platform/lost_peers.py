from collections.abc import Callable
from typing import Any

from ascend_overlay.patches.vllm_classes import members
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_ENGINE = "vllm.v1.engine.core:DPEngineCoreProc"


def _watching_peers(original: Callable[[Any], None]) -> Callable[[Any], None]:
    def run_busy_loop(self: Any) -> None:
        from ascend_overlay.runner.distributed.lost_peers import watching_peers

        with watching_peers(self):
            original(self)

    return run_busy_loop


def _probe() -> Evidence:
    import socket
    import time
    from contextlib import suppress
    from types import SimpleNamespace

    from vllm.distributed.utils import create_tcp_store
    from vllm.v1.engine.core import DPEngineCoreProc

    listener = socket.create_server(("127.0.0.1", 0))
    store = create_tcp_store(
        *listener.getsockname(), listener, is_master=True, wait_for_workers=False
    )
    before = store.num_keys()

    def stay_idle() -> None:
        deadline = time.monotonic() + 2
        while store.num_keys() == before and time.monotonic() < deadline:
            time.sleep(0.01)
        raise SystemExit

    engine = SimpleNamespace(
        vllm_config=SimpleNamespace(parallel_config=SimpleNamespace(world_size=1)),
        dp_store=store,
        dp_rank=0,
        dp_size=2,
        enable_fault_tolerance=False,
        engines_running=False,
        collective_rpc=lambda *args, **kwargs: [],
        _handle_shutdown=lambda: True,
        _process_input_queue=stay_idle,
    )
    with suppress(SystemExit):
        DPEngineCoreProc.run_busy_loop(engine)
    is_silent = store.num_keys() == before
    return Evidence(
        is_silent, f"an idle engine gives its peers {'no' if is_silent else 'a'} sign of life"
    )


PATCH = Patch(
    id="lost-peers",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={f"{_ENGINE}.run_busy_loop": _watching_peers},
    versions=">=0.34.0",
    reason=(
        "When one data-parallel engine of a mixture of experts is frozen or cut off, the others' "
        "requests wait for 5 to 30 minutes, and /health passes. If it is killed on another host "
        "while all are idle, /health passes until the next request."
    ),
    remove_when="vLLM's data-parallel engines notice a silent peer, idle or not.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM watches only its own child processes."),
    probe=_probe,
    relies_on=(
        *members(_ENGINE, "dp_store", "dp_rank", "dp_size"),
        *members("vllm.v1.engine.core:EngineCoreProc", "is_running", "_send_engine_dead"),
        *members("vllm.v1.engine.core:EngineCore", "collective_rpc", "model_executor"),
    ),
    indispensable=False,
)
