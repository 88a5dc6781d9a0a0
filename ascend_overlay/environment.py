"""Inspects the environment for an Ascend host, and for settings that shut the overlay out."""

import os
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from ascend_overlay.errors import OverlayError
from ascend_overlay.installation import has_torch_npu, package_folder

PLUGIN_NAME = "ascend_overlay"
VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
MODELSCOPE = "VLLM_USE_MODELSCOPE"


def check_environment() -> None:
    if os.environ.get("VLLM_TARGET_DEVICE", "").lower() == "cpu":
        raise OverlayError(
            "VLLM_TARGET_DEVICE=cpu makes vLLM ignore every platform plugin, ours included.",
            fix="Unset it. To serve on the host, set ASCEND_OVERLAY_DEVICE=cpu.",
        )
    if not _is_allowed(PLUGIN_NAME):
        listed = os.environ["VLLM_PLUGINS"]
        fixed = [
            name.strip() for name in listed.split(",") if name.strip() not in ("", PLUGIN_NAME)
        ]
        raise OverlayError(
            f"VLLM_PLUGINS={listed!r} shuts out our platform.",
            fix=f"Unset it, or set VLLM_PLUGINS={','.join([*fixed, PLUGIN_NAME])}",
        )
    if active := [name for name in _vllm_ascend_plugins() if _is_allowed(name)]:
        raise OverlayError(
            f"vllm-ascend is active (plugins: {', '.join(active)}) and patches the same code as "
            "the overlay.",
            fix=f"Run `pip uninstall vllm-ascend`, or set VLLM_PLUGINS={PLUGIN_NAME}",
        )


def uses_modelscope() -> bool:
    return os.environ.get(MODELSCOPE, "").strip().lower() in ("1", "true")  # as vLLM reads it


def check_modelscope() -> None:
    """Refuse VLLM_USE_MODELSCOPE without the package, which vLLM imports even for a folder."""
    if uses_modelscope() and package_folder("modelscope") is None:
        raise OverlayError(
            f"{MODELSCOPE} is set, and the package modelscope is not installed.",
            fix='Run `pip install ".[modelscope]"` in the overlay\'s clone, or `pip install '
            "modelscope`. For a model on disk or on Hugging Face, unset the variable instead.",
        )


def check_platform_is_unresolved() -> None:
    """Refuse a process whose vLLM has already chosen a platform.

    The choice cannot be undone: vLLM's modules copy the platform, and act on it, as they load.
    """
    # Not `current_platform`, as reading that makes the choice.
    platform = getattr(sys.modules.get("vllm.platforms"), "_current_platform", None)
    if platform is not None:
        raise OverlayError(
            f"hook.install() came too late: vLLM has already chosen {type(platform).__name__}, "
            "as `from vllm import LLM` and most of its other imports do. Call it before importing "
            "vLLM, or set ASCEND_OVERLAY=1 before Python starts. In a notebook, restart the kernel."
        )


def sign_of_ascend(root: Path = Path("/"), environ: Mapping[str, str] = os.environ) -> str | None:
    """Return the evidence of an Ascend host, which makes `auto` insist on an NPU, or None."""
    if node := next(root.glob("dev/davinci*"), None):
        return f"{node} exists"
    if VISIBLE_DEVICES in environ:
        return f"{VISIBLE_DEVICES} is set"
    return "torch-npu is installed" if has_torch_npu() else None


def cache_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "ascend-overlay")


def _is_allowed(plugin: str) -> bool:
    # As vLLM reads it: no stripping, and an empty value allows nothing.
    return "VLLM_PLUGINS" not in os.environ or plugin in os.environ["VLLM_PLUGINS"].split(",")


def _vllm_ascend_plugins() -> list[str]:
    try:
        entries = metadata.distribution("vllm-ascend").entry_points
    except metadata.PackageNotFoundError:
        return []
    return [entry.name for entry in entries if entry.group.startswith("vllm.")]
