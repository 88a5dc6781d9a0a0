"""The real torch-npu, kept out of the project's environments, and a CANN for it to load."""

import fcntl
import hashlib
import os
import shutil
import sys
from functools import cache
from importlib import metadata

from ascend_overlay.checks.versions import for_this_build
from ascend_overlay.version_gates.records import load_record, release_of
from tests.real_torch_npu import cann
from tests.support.processes import BIN, ROOT, succeed

CACHE = ROOT / ".cache" / "real-torch-npu"


@cache
def torch_npu_folder(version=None):
    """For PYTHONPATH. By default the version that goes with the installed vLLM."""
    record = for_this_build(load_record(release_of(metadata.version("vllm"))))
    version = version or record.torch_npu
    name = f"{version}-{sys.implementation.cache_tag}"
    return made_once(name, lambda folder: install_apart(folder, f"torch-npu=={version}"))


def install_apart(folder, *packages):
    """Without their dependencies, and into no environment."""
    options = "--quiet", "--no-deps", "--compile-bytecode", "--python", sys.executable
    succeed(BIN / "uv", "pip", "install", *options, "--target", folder, *packages)


def without_cann():
    """The variables of a host that has torch-npu and nothing else of Ascend's."""
    return {"PYTHONPATH": _prepend(torch_npu_folder(), "PYTHONPATH")}


def stand_in_cann(chip):
    """The variables with which the real torch-npu finds one card, whose kernels do nothing.

    `chip` is a key of `cann.SOC_NAMES`, or a SoC name as CANN gives it. PYTHONPATH is included.
    """
    package = torch_npu_folder()
    recipe = hashlib.sha256(b"".join(path.read_bytes() for path in cann.SOURCES)).hexdigest()[:12]
    home = made_once(
        f"cann-{package.name}-{recipe}", lambda folder: cann.build(package / "torch_npu", folder)
    )
    return without_cann() | {
        "LD_LIBRARY_PATH": _prepend(home / "lib64", "LD_LIBRARY_PATH"),
        "ASCEND_HOME_PATH": str(home),
        "ASCEND_OPP_PATH": str(home / "opp"),
        "STAND_IN_SOC_NAME": cann.SOC_NAMES.get(chip, chip),
        "TASK_QUEUE_ENABLE": "0",  # so that a call has reached the runtime when it returns
    }


def _prepend(folder, variable):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def made_once(name, make):
    folder, draft = CACHE / name, CACHE / f"{name}.draft"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.is_dir():
            # Renamed into place, so that an interrupted run leaves nothing that looks complete.
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            make(draft)
            draft.rename(folder)
    return folder
