import os
from collections.abc import Callable
from types import SimpleNamespace

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


def _also_for_npus(original: Callable[[], None]) -> Callable[[], None]:
    def _maybe_force_spawn() -> None:
        import torch

        original()
        if os.environ.get(_METHOD) != "spawn" and hasattr(torch, "npu"):
            from ascend_overlay.logger import logger

            if torch.npu.is_initialized():
                logger.warning("This process has used the NPU, so it spawns its workers.")
                os.environ[_METHOD] = "spawn"

    return _maybe_force_spawn


def _probe() -> Evidence:
    from unittest import mock

    from vllm.utils.system_utils import get_mp_context

    with (
        mock.patch.dict(os.environ, {_METHOD: "fork"}),
        mock.patch("torch.npu", SimpleNamespace(is_initialized=lambda: True), create=True),
    ):
        method = get_mp_context().get_start_method()
    return Evidence(method == "fork", f"once the NPU is in use, workers start by {method}")


PATCH = Patch(
    id="spawn-after-npu",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={"vllm.utils.system_utils:_maybe_force_spawn": _also_for_npus},
    versions=">=0.34.0",
    reason=(
        "A script that has used the NPU cannot start the LLM class: its engine is forked, and "
        "torch-npu refuses to run there. vLLM spawns instead only after CUDA or XPU."
    ),
    remove_when="vLLM asks the platform whether its runtime has started.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM checks the devices in its own tree."),
    probe=_probe,
    indispensable=False,
)
