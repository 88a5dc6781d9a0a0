import sys
from collections.abc import Callable
from typing import Any

from ascend_overlay.installation import has_torch_npu
from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState


def _only_once_loaded(original: Callable[..., bool]) -> Callable[..., bool]:
    def is_torch_npu_available(*args: Any, **kwargs: Any) -> bool:
        return "torch_npu" in sys.modules and original(*args, **kwargs)

    return is_torch_npu_available


def _probe() -> Evidence:
    from ascend_overlay.patches.probing import loads_torch_npu

    # torch's own autoload is another patch's matter.
    code = "import torch, transformers.utils as utils; utils.is_torch_npu_available()"
    return loads_torch_npu("transformers' check for an NPU", code, autoload=False)


PATCH = Patch(
    id="transformers-npu-check",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={"transformers.utils.import_utils:is_torch_npu_available": _only_once_loaded},
    versions=">=0.34.0",
    only_if=has_torch_npu,
    reason=(
        "With torch-npu installed, importing a transformers model loads it. Without CANN that "
        "stops the cpu device with an ImportError, and with CANN it shuts out the simulators."
    ),
    remove_when="transformers looks for an NPU without importing torch_npu.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "transformers takes installed to mean usable."),
    probe=_probe,
    indispensable=False,
)
