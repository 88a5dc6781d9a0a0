import sys
from collections.abc import Callable
from typing import Any

from ascend_overlay.installation import has_torch_npu, package_folder
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _only_once_loaded(original: Callable[..., bool]) -> Callable[..., bool]:
    def is_npu_available(*args: Any, **kwargs: Any) -> bool:
        return "torch_npu" in sys.modules and original(*args, **kwargs)

    return is_npu_available


def _probe() -> Evidence:
    from ascend_overlay.patches.probing import loads_torch_npu

    return loads_torch_npu("importing accelerate", "import torch, accelerate", autoload=False)


PATCH = Patch(
    id="accelerate-npu-check",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={"accelerate.utils.imports:is_npu_available": _only_once_loaded},
    versions=">=0.34.0",
    only_if=lambda: has_torch_npu() and package_folder("accelerate") is not None,
    reason=(
        "peft brings accelerate, which transformers then imports, and which loads torch-npu. With "
        "CANN that shuts out the simulators."
    ),
    remove_when="accelerate looks for an NPU without importing torch_npu.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "accelerate takes installed to mean usable."),
    probe=_probe,
    indispensable=False,
)
