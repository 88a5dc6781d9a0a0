from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _on_host() -> bool:
    from vllm.platforms import current_platform

    return bool(current_platform.ray_device_key == "CPU")


def _no_accelerator(original: Callable[[], dict[str, Any]]) -> Callable[[], dict[str, Any]]:
    # The worker's placement group has already reserved its CPU.
    return lambda: {"num_gpus": 0} if _on_host() else original()


def _rank_for_card(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def get_node_and_physical_gpu_ids(self: Any) -> Any:
        if not _on_host():
            return original(self)
        import ray

        return ray.get_runtime_context().get_node_id(), [self._init_kwargs["rank"]]

    return get_node_and_physical_gpu_ids


def _probe() -> Evidence:
    from vllm.platforms import current_platform
    from vllm.v1.executor.ray_executor_v2 import RayExecutorV2

    from ascend_overlay.patches.probing import replaced

    with replaced(current_platform, "ray_device_key", "CPU"):
        options = RayExecutorV2._get_actor_resource_kwargs()
    return Evidence("CPU" in options.get("resources", {}), f"a worker asks Ray for {options}")


PATCH = Patch(
    id="ray-on-host",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        "vllm.v1.executor.ray_executor_v2:RayExecutorV2._get_actor_resource_kwargs": (
            _no_accelerator
        ),
        "vllm.v1.executor.ray_executor_v2:RayWorkerProc.get_node_and_physical_gpu_ids": (
            _rank_for_card
        ),
    },
    versions=">=0.34.0",
    reason=(
        "On the cpu device, the Ray executor fails to start: it asks Ray for an accelerator named "
        "CPU, and then for that accelerator's id."
    ),
    remove_when="vLLM's Ray executor can place workers that have no accelerator.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM's own CPU platform does not use Ray."),
    probe=_probe,
    relies_on=("vllm.v1.executor.ray_executor_v2:RayWorkerProc._init_kwargs",),
    indispensable=False,
    only_if=lambda: find_spec("ray") is not None,  # without it, the targets cannot be imported
)
