from collections.abc import Callable
from importlib.metadata import EntryPoints
from typing import Any

from ascend_overlay.installation import has_torch_npu
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _without_torch_npu(original: Callable[..., Any]) -> Callable[..., Any]:
    # Not TORCH_DEVICE_BACKEND_AUTOLOAD=0: that stops every backend, and children inherit it.
    def entry_points(**selection: Any) -> Any:
        found = original(**selection)
        if selection != {"group": "torch.backends"}:
            return found
        return EntryPoints(entry for entry in found if entry.module != "torch_npu")

    return entry_points


def _probe() -> Evidence:
    from ascend_overlay.patches.probing import loads_torch_npu

    return loads_torch_npu("`import torch`", "import torch", autoload=True)


PATCH = Patch(
    id="torch-npu-autoload",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={"importlib.metadata:entry_points": _without_torch_npu},
    versions=">=0.34.0",
    only_if=has_torch_npu,
    reason=(
        "With torch-npu installed, `import torch` loads it. Without CANN that stops every program "
        "with 'Failed to load the backend extension', and with CANN it shuts out the simulators."
    ),
    remove_when="torch-npu's entry point loads nothing until an NPU is asked for.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "torch loads backends this way on purpose."),
    probe=_probe,
    indispensable=False,
)
