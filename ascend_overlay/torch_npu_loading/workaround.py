"""Lets torch-npu load beside a CUDA build of torch, or says how to do without that build."""

from importlib import metadata
from pathlib import Path

from ascend_overlay.errors import OverlayError
from ascend_overlay.torch_npu_loading import remembered
from ascend_overlay.torch_npu_loading.allocator_keys import retire_shared_keys
from ascend_overlay.torch_npu_loading.trial import Outcome, TrialStatus, try_workaround

_FROM_TORCH_INDEX = ("torch", "torchvision", "torchaudio")


def apply_workaround(torch: Path, torch_npu: Path) -> None:
    """Rename torch's allocator keys, if a trial shows that to be safe, and raise otherwise.

    Call it once, when torch's libraries are loaded and torch-npu's are not.
    """
    file = remembered.file_for(torch, torch_npu)
    outcome = remembered.recall(file)
    if outcome is None:
        outcome = try_workaround(torch, torch_npu)
        remembered.remember(file, outcome)
    # With a library missing, torch-npu's own import goes on to say which.
    if outcome.status not in (TrialStatus.WORKS, TrialStatus.NO_LIBRARY):
        raise _startup_error(outcome, file)
    retire_shared_keys(torch)


def _startup_error(outcome: Outcome, file: Path) -> OverlayError:
    retry = f" To try the workaround again, delete {file}." if file.is_file() else ""
    return OverlayError(
        "torch-npu aborts beside this CUDA build of torch, and the overlay's workaround failed in "
        f"a trial process: {outcome.detail.rstrip('.')}. Install the CPU build of torch: "
        f"`pip install --force-reinstall --no-deps --index-url <PyTorch's CPU index> "
        f"{' '.join(_installed_versions())}`.{retry}"
    )


def _installed_versions() -> list[str]:
    """Return pins for torch and the installed packages that are built against it."""
    pins = []
    for name in _FROM_TORCH_INDEX:
        try:
            pins.append(f"{name}=={metadata.version(name).partition('+')[0]}")
        except metadata.PackageNotFoundError:
            continue
    return pins or ["torch"]
