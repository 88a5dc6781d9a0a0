"""The Mooncake wheel, which only KV transfer needs. It is imported, and nothing is started."""

import re
from importlib import metadata

from packaging.version import Version

from ascend_overlay.checks.child import ChildFailed, ask
from ascend_overlay.checks.result import Check, failed, passed, sentence, skipped
from ascend_overlay.checks.versions import installed_version

_FAMILY = "mooncake-transfer-engine"
_FOR_HOST, _FOR_NPU = f"{_FAMILY}-non-cuda", f"{_FAMILY}-npu"
_VERSION = "0.3.13.post1"  # earlier non-cuda wheels link CUDA despite their name
_SYSTEM_PACKAGES = {"libibverbs": "libibverbs1", "libnuma": "libnuma1", "libcurl": "libcurl4"}
_OF_CANN = ("libascend", "libllm_datadist", "libmetadef")


def check_mooncake(on_npu: bool, timeout: float) -> Check:
    install = f"pip install {_FOR_NPU if on_npu else _FOR_HOST}=={_VERSION}"
    if not (wheels := _installed_wheels()):
        return skipped("mooncake", f"Not installed. Only KV transfer needs it: `{install}`.")
    found = " and ".join(f"{name} {version}" for name, version in wheels.items())
    swap = f"Run `pip uninstall {' '.join(wheels)}`, then `{install}`."
    if len(wheels) > 1:
        return failed("mooncake", f"{found} overwrite each other's files.", swap)
    ((name, version),) = wheels.items()
    if name not in (_FOR_HOST, _FOR_NPU):
        return failed("mooncake", f"{found} is built for other hardware.", swap)
    if Version(version) < Version(_VERSION):
        return failed("mooncake", f"{found} is older than {_VERSION}.", swap)
    try:
        ask("import_mooncake", timeout)
    except ChildFailed as failure:
        fix = _library_fix(str(failure), on_npu) or swap
        return failed("mooncake", sentence(f"{found} does not load: {failure}"), fix)
    return passed("mooncake", f"{found} loads.")


def _installed_wheels() -> dict[str, str]:
    names = {re.sub(r"[-_.]+", "-", found.name or "").lower() for found in metadata.distributions()}
    return {
        name: version
        for name in sorted(names)
        if name.startswith(_FAMILY) and (version := installed_version(name))
    }


def _library_fix(failure: str, on_npu: bool) -> str | None:
    missing = re.search(r"(lib[\w+-]+)\.so[\d.]*: cannot open", failure)
    if missing and missing[1] in _SYSTEM_PACKAGES:
        # The loader names only the first library that it misses.
        packages = " ".join(_SYSTEM_PACKAGES.values())
        return f"Run `apt-get install {packages}`, or your system's equivalent."
    if missing and missing[1].startswith(_OF_CANN) and on_npu:
        return "That library is CANN's. Install the toolkit, and source its set_env.sh."
    return None
