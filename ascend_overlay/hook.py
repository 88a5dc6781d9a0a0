"""Waits for vLLM to be imported, then switches the overlay on. A few patches need only torch.

`ascend_overlay.pth` runs this in every Python that has ASCEND_OVERLAY set, so the rest of the
overlay is imported only inside the callbacks.
"""

import sys

from ascend_overlay.import_hooks import before_import

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


def install() -> None:
    """Switch the overlay on when vLLM is imported, or now if it has been. Safe to repeat.

    Raises OverlayError, and patches nothing in vLLM, if vLLM has already chosen its platform.
    """
    before_import("vllm", _activate)
    before_import("torch", _prepare_for_torch)
    if "torch" in sys.modules:
        _prepare_for_torch(sys.modules["torch"])
    if "vllm" in sys.modules:
        _activate(sys.modules["vllm"])


def _prepare_for_torch(torch: "ModuleType") -> None:
    from ascend_overlay.patching.early import prepare

    prepare()


def _activate(vllm: "ModuleType") -> None:
    from ascend_overlay.activation import activate

    activate(vllm)
