"""Tries the cure in a child process, where an abort or a bad write harms nobody."""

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


class Verdict(StrEnum):
    WORKS = "works"
    FAILS = "fails"
    # The two below say nothing lasting about the builds.
    NO_LIBRARY = "no-library"  # the cure did no harm, but torch-npu lacks a library, such as CANN
    INTERRUPTED = "interrupted"


class Outcome(NamedTuple):
    verdict: Verdict
    detail: str = ""


def try_cure(torch: Path, torch_npu: Path) -> Outcome:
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
        return Outcome(Verdict.INTERRUPTED, f"it did not run to its end ({type(error).__name__})")
    # CANN writes to standard output too.
    for line in child.stdout.splitlines():
        if line.startswith(__name__):
            verdict, _, detail = line.removeprefix(__name__).partition(" ")
            return Outcome(Verdict(verdict), detail)
    if -child.returncode in _CRASHES:
        return Outcome(Verdict.FAILS, f"it died of {signal.Signals(-child.returncode).name}")
    last_words = child.stderr.strip().rpartition("\n")[2]
    return Outcome(Verdict.INTERRUPTED, f"it ended with {child.returncode}: {last_words}")


def _report() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    verdict, detail = _load(*map(Path, sys.argv[1:]))
    print(f"\n{__name__}{verdict} {' '.join(detail.split())}", flush=True)
    os._exit(0)  # the library's destructors expect the whole package to have been imported


def _load(torch: Path, torch_npu: Path) -> Outcome:
    import_module("torch")
    try:
        retire_shared_keys(torch)
    except (AttributeError, OSError, ValueError) as error:
        return Outcome(Verdict.FAILS, str(error))
    try:
        # Its keys are registered as it is loaded. That touches no card.
        ctypes.CDLL(str(torch_npu / "lib" / "libtorch_npu.so"))
    except OSError as error:
        return Outcome(Verdict.NO_LIBRARY, str(error))
    return Outcome(Verdict.WORKS)
