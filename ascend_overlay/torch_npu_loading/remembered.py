"""Stores the outcome of a trial, in one small file for each pair of builds."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from ascend_overlay import __version__
from ascend_overlay.environment import cache_folder
from ascend_overlay.torch_npu_loading.trial import Outcome, TrialStatus

_LASTING = (TrialStatus.WORKS, TrialStatus.FAILS)


def file_for(torch: Path, torch_npu: Path) -> Path:
    """Return the outcome's file. Its name changes with either build, or the overlay's version."""
    libraries = [*torch.glob("lib/libc10*.so"), *torch_npu.glob("lib/libtorch_npu.so")]
    builds = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in libraries]
    key = hashlib.sha256(repr((__version__, sorted(builds))).encode()).hexdigest()[:16]
    return cache_folder() / f"allocator-keys-{key}.json"


def recall(file: Path) -> Outcome | None:
    try:
        stored = json.loads(file.read_bytes())
        outcome = Outcome(TrialStatus(stored["verdict"]), str(stored["detail"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return outcome if outcome.status in _LASTING else None


def remember(file: Path, outcome: Outcome) -> None:
    """Store a lasting outcome. Where nothing can be written, each process repeats the trial."""
    if outcome.status not in _LASTING:
        return
    draft = file.with_suffix(f".{os.getpid()}")  # several workers may be here at once
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"verdict": outcome.status, "detail": outcome.detail}) + "\n")
        draft.replace(file)
    except OSError:
        with suppress(OSError):
            draft.unlink()
