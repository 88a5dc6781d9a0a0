from collections.abc import Callable

from ascend_overlay.patches.probing import replaced
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _only_with_accelerator(original: Callable[[], None]) -> Callable[[], None]:
    def empty() -> None:
        import torch

        if torch.accelerator.is_available():
            original()

    return empty


def _probe() -> Evidence:
    import torch
    from vllm.distributed.parallel_state import cleanup_dist_env_and_memory

    # Only a CPU build of torch raises here, so watch for the call instead.
    calls = []
    with replaced(torch._C, "_accelerator_emptyHostCache", lambda: calls.append(True)):
        cleanup_dist_env_and_memory()
    return Evidence(bool(calls), f"calls into the accelerator, with none present: {len(calls)}")


PATCH = Patch(
    id="host-empty-cache",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={
        "torch.accelerator:empty_cache": _only_with_accelerator,
        "torch.accelerator:empty_host_cache": _only_with_accelerator,
    },
    versions=">=0.34.0",
    reason=(
        "On the cpu device with a CPU build of torch, as Ascend images carry, loading stops with "
        "'Cannot access accelerator device when none is available'."
    ),
    remove_when="vLLM empties these caches only where there is an accelerator.",
    upstream=Upstream(
        UpstreamState.NOT_REPORTED, "vLLM's own CPU worker replaces empty_cache too."
    ),
    probe=_probe,
    indispensable=False,
)
