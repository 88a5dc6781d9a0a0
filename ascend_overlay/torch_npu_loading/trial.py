"""Tries the workaround in a child process, where an abort or a bad write harms nobody."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from ascend_overlay.settings import SWITCH
from ascend_overlay.torch_npu_loading.allocator_keys import retire_shared_keys

_TIMEOUT_SECONDS = 300
_CRASHES = (signal.SIGABRT, signal.SIGBUS, signal.SIGSEGV)


class TrialStatus(StrEnum):
    WORKS = "works"
    FAILS = "fails"
    # The two below say nothing lasting about the builds.
    NO_LIBRARY = "no-library"  # no harm was done, but torch-npu lacks a library, such as CANN
    INTERRUPTED = "interrupted"


class Outcome(NamedTuple):
    status: TrialStatus
    detail: str = ""


def try_workaround(torch: Path, torch_npu: Path) -> Outcome:
    code = f"from {__name__} import _report; _report()"
    environment = os.environ | {
        SWITCH: "0",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),  # the same torch as ours
    }
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", code, torch, torch_npu],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return Outcome(
            TrialStatus.INTERRUPTED, f"it did not run to its end ({type(error).__name__})"
        )
    # CANN writes to standard output too.
    for line in child.stdout.splitlines():
        if line.startswith(__name__):
            status, _, detail = line.removeprefix(__name__).partition(" ")
            return Outcome(TrialStatus(status), detail)
    if -child.returncode in _CRASHES:
        return Outcome(TrialStatus.FAILS, f"it died of {signal.Signals(-child.returncode).name}")
    last_line = child.stderr.strip().rpartition("\n")[2]
    return Outcome(TrialStatus.INTERRUPTED, f"it ended with {child.returncode}: {last_line}")


def _report() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    status, detail = _load(*map(Path, sys.argv[1:]))
    print(f"\n{__name__}{status} {' '.join(detail.split())}", flush=True)
    os._exit(0)  # the library's destructors expect the whole package to have been imported


def _load(torch: Path, torch_npu: Path) -> Outcome:
    import_module("torch")
    try:
        retire_shared_keys(torch)
    except (AttributeError, OSError, ValueError) as error:
        return Outcome(TrialStatus.FAILS, str(error))
    try:
        # Its keys are registered as it is loaded. That touches no card.
        ctypes.CDLL(str(torch_npu / "lib" / "libtorch_npu.so"))
    except OSError as error:
        return Outcome(TrialStatus.NO_LIBRARY, str(error))
    return Outcome(TrialStatus.WORKS)
