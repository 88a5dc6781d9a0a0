import os
from collections.abc import Callable

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_Collect = Callable[[set[str]], dict[str, str]]


def _without_cards(original: _Collect) -> _Collect:
    def get_driver_env_vars(worker_specific_vars: set[str]) -> dict[str, str]:
        from vllm.platforms import current_platform

        return original(worker_specific_vars | {current_platform.device_control_env_var})

    return get_driver_env_vars


def _probe() -> Evidence:
    from unittest import mock

    from vllm.platforms import current_platform
    from vllm.v1.executor.ray_env_utils import get_driver_env_vars
    from vllm.v1.executor.ray_utils import WORKER_SPECIFIC_ENV_VARS

    from ascend_overlay.patches.probing import replaced

    name = "ASCEND_RT_VISIBLE_DEVICES"
    with (
        mock.patch.dict(os.environ, {name: "2,3"}),
        replaced(current_platform, "device_control_env_var", name),
    ):
        copied = get_driver_env_vars(WORKER_SPECIFIC_ENV_VARS).get(name)
    return Evidence(copied is not None, f"a worker on any host gets {name}={copied}")


PATCH = Patch(
    id="ray-visible-cards",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={"vllm.v1.executor.ray_env_utils:get_driver_env_vars": _without_cards},
    versions=">=0.34.0",
    reason=(
        "The driver's ASCEND_RT_VISIBLE_DEVICES reaches every Ray worker, and hides the card that "
        "Ray gave it. vLLM holds back only the GPUs' variables."
    ),
    remove_when="vLLM holds back the platform's own variable for visible devices.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM keeps a fixed list of names."),
    probe=_probe,
    indispensable=False,
)
