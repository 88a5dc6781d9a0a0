"""Checks the overlay's variables, its hook, other platform plugins and a real start."""

import os
import shutil
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from ascend_overlay.checks.child import ChildFailed, ask
from ascend_overlay.checks.result import Check, failed, noted, passed, refused, sentence
from ascend_overlay.environment import MODELSCOPE, PLUGIN_NAME, check_environment, check_modelscope
from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.index import check_skips, load_index
from ascend_overlay.settings import (
    ASSUME_VLLM,
    DEVICE,
    SWITCH,
    OverlaySettings,
    is_switched_on,
    read_settings,
)


def check_settings() -> tuple[Check, OverlaySettings]:
    """Check the variables, and return the settings too: after a mistake, those still valid."""
    try:
        settings = read_settings()
        check_skips(load_index(), settings.skip)
        is_on = is_switched_on()
    except OverlayError as error:
        return refused("settings", error), _readable_settings()
    switch = "The overlay is on" if is_on else f"Serve with {SWITCH}=1, which is not set here"
    return passed("settings", f"The overlay's variables are valid. {switch}."), settings


def _readable_settings() -> OverlaySettings:
    try:
        return read_settings({name: os.environ.get(name, "") for name in (DEVICE, ASSUME_VLLM)})
    except OverlayError:
        return read_settings({})


def check_hook(timeout: float) -> Check:
    fix = (
        f"Run `{sys.executable} -m pip install --force-reinstall --no-deps .` in the project's "
        "clone, which puts ascend_overlay.pth in site-packages. Python reads no such file from "
        "PYTHONPATH."
    )
    try:
        is_waiting = ask("hook_is_waiting", timeout, overlay_on=True)
    except ChildFailed as failure:
        return failed("hook", sentence(f"A Python started with {SWITCH}=1 fails: {failure}"), fix)
    if not is_waiting:
        return failed("hook", f"A Python started with {SWITCH}=1 does not run the hook.", fix)
    ours, first = Path(sysconfig.get_path("scripts"), "vllm"), shutil.which("vllm")
    if first and ours.exists() and not ours.samefile(first):
        detail = f"The hook runs in this Python, but `vllm` on PATH is another's: {first}."
        return noted("hook", detail, f"Serve with {ours}, or activate its environment.")
    return passed("hook", f"A Python started with {SWITCH}=1 runs the hook.")


def check_plugins() -> Check:
    try:
        check_environment()
    except OverlayError as error:
        return refused("plugins", error)
    others = metadata.entry_points(group="vllm.platform_plugins").names - {PLUGIN_NAME}
    if "VLLM_PLUGINS" in os.environ:
        others &= set(os.environ["VLLM_PLUGINS"].split(","))
    if others:
        return noted(
            "plugins",
            f"vLLM stops if another platform plugin claims this host: {', '.join(sorted(others))}.",
            f"Uninstall it, or set VLLM_PLUGINS={PLUGIN_NAME}",
        )
    return passed("plugins", "No rival plugin, and no variable of vLLM's shuts ours out.")


def check_hub() -> Check:
    try:
        check_modelscope()
    except OverlayError as error:
        return refused("modelscope", error)
    return passed("modelscope", f"{MODELSCOPE} is set, and the package modelscope is installed.")


def check_startup(timeout: float) -> Check:
    try:
        label = ask("start_vllm", timeout, overlay_on=True)
    except ChildFailed as failure:
        return failed(
            "startup",
            sentence(f"vLLM does not start with the overlay on: {failure}"),
            "Put right what that names. `pip check` finds missing packages, and "
            f"`{SWITCH}=1 vllm serve MODEL` shows the whole error.",
        )
    return passed("startup", f"vLLM loads with the overlay on, and takes {label}.")
