"""Checks the environment, chooses the patches and arms them when vLLM is imported."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from ascend_overlay import __version__
from ascend_overlay.environment import (
    check_environment,
    check_modelscope,
    check_platform_is_unresolved,
)
from ascend_overlay.errors import OverlayError, hide_tracebacks
from ascend_overlay.patching import early
from ascend_overlay.patching.apply import Patcher
from ascend_overlay.patching.index import load_index, select
from ascend_overlay.settings import OverlaySettings, is_switched_on, read_settings
from ascend_overlay.version_gates.gate import Admission, admit
from ascend_overlay.version_gates.source import Folder


@dataclass(frozen=True)
class Overlay:
    settings: OverlaySettings
    admission: Admission
    patcher: Patcher

    def identity(self) -> dict[str, str]:
        """Return what all processes of a server must agree on. Their torch builds may differ."""
        return {
            "overlay": __version__,
            "vllm": self.admission.version,
            "patches": ",".join(patch.id for patch in self.patcher.patches if not patch.only_if),
        }


_overlay: Overlay | None = None


def activate(vllm: ModuleType) -> None:
    """Arm the patches. Runs before vLLM's code, and again on each retry of a failed import."""
    global _overlay
    hide_tracebacks()
    if _overlay is None:
        if not is_switched_on():
            return
        _overlay = _prepare(Path(vllm.__path__[0]).parent)
    _overlay.patcher.arm()


def active_overlay() -> Overlay:
    if _overlay is None:
        raise OverlayError(
            "This process runs without the overlay's patches. Set ASCEND_OVERLAY=1 before Python "
            "starts, in every process of the server."
        )
    return _overlay


def _prepare(vllm_parent: Path) -> Overlay:
    settings = read_settings()
    check_environment()
    check_modelscope()
    check_platform_is_unresolved()
    index = load_index()
    admission = admit(Folder(vllm_parent), index, settings.assume_vllm)
    if admission.warning:
        warnings.warn(f"ascend-overlay: {admission.warning}", RuntimeWarning, stacklevel=1)
    patches = select(index, admission.release, settings.skip)
    early.prepare()
    return Overlay(settings, admission, Patcher(patches, early.APPLIED))
