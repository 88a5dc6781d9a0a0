"""Checks vLLM, torch and torch-npu against the gate records."""

from dataclasses import replace
from importlib import metadata

from ascend_overlay.checks.child import ChildFailed, FailureKind, ask
from ascend_overlay.checks.result import Check, failed, noted, passed, refused, sentence
from ascend_overlay.errors import OverlayError
from ascend_overlay.installation import has_torch_npu, package_folder
from ascend_overlay.patching.index import load_index
from ascend_overlay.version_gates.gate import admit, installed_vllm
from ascend_overlay.version_gates.records import Record, load_record, supported_releases

_TORCH_OF_EMPTY_BUILDS = "2.13.0"  # and torch-npu, in vllm-ascend's images and in ours


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def check_vllm(assume: str | None) -> tuple[Check, Record]:
    """Check vLLM, and return its record too, or the newest record if it is not admitted."""
    release = supported_releases()[-1]
    install = f"Run `pip install vllm=={release}`."
    if (source := installed_vllm()) is None:
        return failed("vllm", "vLLM is not installed.", install), load_record(release)
    try:
        version, release, warning = admit(source, load_index(), assume)
    except OverlayError as error:
        return refused("vllm", error), load_record(release)
    check = noted("vllm", warning, install) if warning else passed("vllm", f"vLLM {version}.")
    return check, load_record(release)


def for_this_build(record: Record) -> Record:
    """Return the record with the torch and torch-npu that the installed build of vLLM takes.

    A `+empty` build has no compiled code, and so is not tied to the torch of vLLM's wheel.
    """
    if not _is_empty() or _series(installed_version("torch") or "") == _series(record.torch):
        return record
    return replace(record, torch=_TORCH_OF_EMPTY_BUILDS, torch_npu=_TORCH_OF_EMPTY_BUILDS)


def _is_empty() -> bool:
    return (installed_version("vllm") or "").endswith("+empty")


def check_torch(record: Record, timeout: float) -> Check:
    pin = f"torch=={record.torch}"
    if _is_empty():  # pip's own index may have only the build for CUDA
        pin += " --index-url <PyTorch's CPU index>"
    if package_folder("torch") is None:
        install = f"Run `pip install vllm=={record.vllm}`, which brings torch {record.torch}."
        if _is_empty():  # which brings no torch
            install = f"Run `pip install {pin}`."
        return failed("torch", "torch is not installed.", install)
    try:
        version = ask("import_torch", timeout)
    except ChildFailed as failure:
        reinstall = f"Run `pip install --force-reinstall {pin}`."
        if failure.how is FailureKind.HUNG:
            reinstall += " On a slow disk, first try a longer --timeout."
        return failed("torch", sentence(f"`import torch` fails: {failure}"), reinstall)
    if _series(version) != _series(record.torch):
        detail = f"torch {version} is installed, and vLLM {record.vllm} needs {record.torch}."
        return failed("torch", detail, f"Run `pip install {pin}`.")
    return passed("torch", f"torch {version}.")


def check_torch_npu(record: Record) -> Check:
    wanted = record.torch_npu or record.torch  # Huawei numbers it after its torch
    install = f"Run `pip install torch-npu=={wanted}`."
    if not has_torch_npu():
        return failed("torch-npu", "torch-npu is not installed.", install)
    if (version := installed_version("torch-npu")) is None:
        return noted(
            "torch-npu", "torch_npu is on the path, with no record of its version.", install
        )
    if _series(version) != _series(wanted):
        detail = (
            f"torch-npu {version} is built for torch {_series(version)}, and vLLM {record.vllm} "
            f"needs torch {record.torch}."
        )
        return failed("torch-npu", detail, install)
    return passed("torch-npu", f"torch-npu {version}.")


def check_autoload(timeout: float) -> Check:
    """Check `import torch` with the overlay off. A failure is a note, as serving avoids it."""
    try:
        ask("import_torch_bare", timeout)
    except ChildFailed as failure:
        detail = f"With the overlay off, torch-npu's autoload breaks `import torch`: {failure}"
        fix = "For programs that run without the overlay, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        return noted("autoload", sentence(detail), fix)
    return passed("autoload", "`import torch` works with the overlay off too.")


def _series(version: str) -> str:
    """Return 2.14 for 2.14.0+cu130. torch-npu shares these two numbers with its torch."""
    return ".".join(version.split(".")[:2])
