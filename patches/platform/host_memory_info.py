from collections.abc import Callable

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

MemoryInfo = Callable[..., tuple[int, int]]


def _of_the_host(original: MemoryInfo) -> MemoryInfo:
    def get_memory_info(*args: object, **kwargs: object) -> tuple[int, int]:
        from ascend_overlay.devices.selection import current_device

        device = current_device()
        if not device.is_host:
            return original(*args, **kwargs)
        memory = device.memory()
        return memory.free, memory.total

    return get_memory_info


def _probe() -> Evidence:
    import inspect

    import torch
    from vllm.model_executor.models import gemma4_mm

    if "torch.accelerator.get_memory_info(" not in inspect.getsource(gemma4_mm):
        return Evidence(False, "Gemma 4 no longer asks torch for the accelerator's memory")
    try:
        free, _ = torch.accelerator.get_memory_info()
    except (RuntimeError, AssertionError) as error:
        return Evidence(True, f"asking for the memory raises {type(error).__name__}")
    return Evidence(False, f"{free} bytes are free")


PATCH = Patch(
    id="host-memory-info",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={"torch.accelerator:get_memory_info": _of_the_host},
    versions=">=0.34.0",
    reason=(
        "On the cpu device, Gemma 4 fails at its first image: it sizes its encoder's batches by "
        "an accelerator's free memory, and there is no accelerator."
    ),
    remove_when="vLLM's models ask the platform for the free memory.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "vLLM's own CPU worker replaces it too."),
    probe=_probe,
    indispensable=False,
)
