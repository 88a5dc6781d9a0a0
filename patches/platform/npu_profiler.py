from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ascend_overlay.patches.probing import replaced
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_MODULE = "vllm.profiler.wrapper"


def _is_on_npu() -> bool:
    from vllm.profiler import wrapper

    return wrapper.current_platform.device_type == "npu"


def _accept_npus(original: Callable[[Any], None]) -> Callable[[Any], None]:
    def validate_worker_profiler_config(profiler_config: Any) -> None:
        if not _is_on_npu():  # there `check_profiler_config` has ruled, before any worker started
            original(profiler_config)

    return validate_worker_profiler_config


def _create_for_npus(original: Callable[..., Any]) -> Callable[..., Any]:
    def create_worker_profiler(profiler_config: Any, **options: Any) -> Any:
        from ascend_overlay.devices.selection import current_device
        from ascend_overlay.runner.profiler import DeviceProfiler

        if _is_on_npu():  # the worker gives it its name and options at each start
            return DeviceProfiler(profiler_config, current_device())
        return original(profiler_config, **options)

    return create_worker_profiler


def _probe() -> Evidence:
    from vllm.config import ProfilerConfig
    from vllm.profiler import wrapper

    config = ProfilerConfig(profiler="torch", torch_profiler_dir="traces")
    try:
        with replaced(wrapper, "current_platform", SimpleNamespace(device_type="npu")):
            wrapper.validate_worker_profiler_config(config)
            made = wrapper.create_worker_profiler(config, worker_name="rank0", local_rank=0)
    except (KeyError, ValueError) as error:
        return Evidence(True, f"a worker on an NPU raises {error!r}")
    return Evidence(False, f"a worker on an NPU gets a {type(made).__name__}")


PATCH = Patch(
    id="npu-profiler",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        f"{_MODULE}:validate_worker_profiler_config": _accept_npus,
        f"{_MODULE}:create_worker_profiler": _create_for_npus,
    },
    versions=">=0.34.0",
    reason=(
        "With --profiler-config a worker on an NPU stops with 'Unsupported profiler device type'. "
        "vLLM knows only torch's profiler, and a card needs torch_npu's."
    ),
    remove_when="vLLM asks the platform for its workers' profiler.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM has a fixed table of device types."),
    probe=_probe,
    indispensable=False,
)
