"""Builds the selftest's report for a bug. Nothing in it names a user, a host or a home."""

import getpass
import os
import platform
import re
from contextlib import suppress
from typing import Any

from ascend_overlay import __version__
from ascend_overlay.checks.host import Host
from ascend_overlay.checks.kernels import KernelRun
from ascend_overlay.checks.versions import installed_version
from ascend_overlay.environment import VISIBLE_DEVICES
from ascend_overlay.settings import DEVICE, SKIP

_VARIABLES = (
    *(DEVICE, SKIP, "ASCEND_OVERLAY_SIM_MISSING_OPS", "ASCEND_OVERLAY_SIM_WRONG_OPS"),
    *(VISIBLE_DEVICES, "ASCEND_LAUNCH_BLOCKING", "PYTORCH_NPU_ALLOC_CONF", "TASK_QUEUE_ENABLE"),
)
_FOLDERS = re.compile(r"(?<![\w/])/(?:[^\s/'\"]+/)+")


def build_report(run: KernelRun, error: str | None, host: Host) -> dict[str, Any]:
    """Return the report as JSON data. `error` is what ended the run early, if anything."""
    kernels = [
        row | {"problem": row["problem"] and anonymous(row["problem"])} for row in run.results
    ]
    return {
        "ok": error is None and bool(kernels) and all(row["ok"] for row in kernels),
        **(run.device or {"device": None, "description": None, "chip": None}),
        "error": error and anonymous(error),
        **describe_installation(host),
        "kernels": kernels,
    }


def describe_installation(host: Host) -> dict[str, object]:
    """Return a report's `versions` and `variables`."""
    variables = {name: anonymous(host.environ[name]) for name in _VARIABLES if name in host.environ}
    return {
        "versions": {
            "ascend-overlay": __version__,
            **{name: installed_version(name) for name in ("vllm", "torch", "torch-npu")},
            "driver": host.driver_version(),
            "cann": host.cann_version(),
            "nnal": host.nnal_version(),
            "python": platform.python_version(),
            "system": f"{platform.system()} {platform.machine()}",
        },
        "variables": variables,
    }


def anonymous(text: str) -> str:
    """Remove user and host names from a text, and the folders of paths, which may hold them."""
    if home := os.path.expanduser("~").rstrip("/"):
        text = re.sub(rf"{re.escape(home)}(?![\w-])", "/<home>", text)  # it may hold spaces
    text = _FOLDERS.sub(".../", text)
    names = {platform.node(): "<host>", platform.node().partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # a container's user may have no name
        names[getpass.getuser()] = "<user>"
    for name in sorted(filter(None, names), key=len, reverse=True):
        whole_word = rf"(?<![a-z0-9<]){re.escape(name)}(?![a-z0-9>])"
        text = re.sub(whole_word, names[name], text, flags=re.IGNORECASE)
    return text
