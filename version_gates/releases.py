"""Opens what a command calls RELEASE: a version, a wheel, or a folder that holds `vllm/`."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ascend_overlay.errors import OverlayError
from ascend_overlay.version_gates.gate import installed_vllm
from ascend_overlay.version_gates.source import Folder, Source, Wheel


@contextmanager
def open_release(name: str) -> Iterator[Source]:
    path = Path(name)
    if path.is_dir():
        yield Folder(path)
    elif path.is_file():
        yield Wheel(path)
    else:
        version = _parse_version(name)
        installed = installed_vllm()
        if installed and installed.version() == version:
            yield installed
        else:
            with tempfile.TemporaryDirectory(prefix="ascend-overlay-") as folder:
                _fetch(version, folder)
                yield Folder(Path(folder))


def _parse_version(name: str) -> str:
    try:
        return str(Version(name))
    except InvalidVersion:
        raise OverlayError(
            f"{name!r} is no version, and no such file or folder exists. Name a version such as "
            "0.35.0, a wheel, or the folder that holds vllm/."
        ) from None


def _fetch(version: str, folder: str) -> None:
    """Through pip or uv, so that the site's index, proxy and certificates hold."""
    print(f"Fetching vLLM {version}...", file=sys.stderr)
    # Wheels only: building an sdist would run its code.
    arguments = ["--no-deps", "--only-binary", ":all:", "--target", folder, f"vllm=={version}"]
    if subprocess.run([*_installer(), *arguments], stdout=sys.stderr, check=False).returncode:
        raise OverlayError(
            f"Could not fetch vLLM {version}; the installer's reason is above. Check the version "
            "and the network, or name a wheel that you have downloaded."
        )


def _installer() -> list[str]:
    uv = [sys.executable, "-m", "uv"] if find_spec("uv") else [shutil.which("uv") or ""]
    if find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", "--no-compile"]
    if uv[0]:
        return [*uv, "pip", "install", "--python", sys.executable]
    raise OverlayError("Fetching a release needs pip or uv. Install one, or name a wheel.")
