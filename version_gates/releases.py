"""Opens what a command calls RELEASE: a version, a wheel, or a folder that holds `vllm/`."""

import os
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

from packaging.version import InvalidVersion, Version

from ascend_overlay.environment import cache_folder
from ascend_overlay.errors import OverlayError
from ascend_overlay.version_gates.gate import installed_vllm
from ascend_overlay.version_gates.installer import Installer, find_installer
from ascend_overlay.version_gates.source import Folder, SourceTree, Wheel


def open_release(name: str | None, offline: bool = False) -> SourceTree:
    """Open the release named, or with no name the installed vLLM."""
    source = _open(name, offline)
    if source.file_of("vllm") is None:
        inside = source.path.name == "vllm" and (source.path / "__init__.py").is_file()
        raise OverlayError(
            f"{source.path} holds no vllm/ package. Name a version, a wheel, or the folder that "
            f"holds vllm/.{f' Did you mean {source.path.parent}?' if inside else ''}"
        )
    return source


def published(version: str, offline: bool) -> SourceTree:
    """Return the Python files of a version on the package index, fetching them only once."""
    kept = cache_folder() / f"vllm-{version}.zip"
    with suppress(OverlayError):  # absent or cut short
        return Wheel(kept)
    if offline:
        raise OverlayError(
            f"vLLM {version} is not in {kept.parent}, and --offline fetches nothing."
        )
    installer = find_installer()
    _check_exists(installer, version)
    print(f"Fetching vLLM {version}...", file=sys.stderr)
    try:
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
            # Renamed into place, so that an interrupted run leaves nothing that looks complete.
            draft = Path(scratch, "draft.zip")
            _archive(installer.fetch(version, Path(scratch, "fetched")), draft)
            draft.replace(kept)
    except OSError as error:
        raise OverlayError(
            f"Cannot keep vLLM {version} in {kept.parent}: {error}. Set XDG_CACHE_HOME to a "
            "folder with 1 GiB free."
        ) from None
    return Wheel(kept)


def _open(name: str | None, offline: bool) -> SourceTree:
    installed = installed_vllm()
    if name is None:
        if installed is None:
            raise OverlayError("vLLM is not installed. Install it, or name a release with --vllm.")
        return installed
    if os.path.isdir(name):
        return Folder(Path(name))
    if os.path.isfile(name):
        return Wheel(Path(name))
    version = _parse_version(name)
    return (
        installed if installed and installed.version() == version else published(version, offline)
    )


def _parse_version(name: str) -> str:
    try:
        version = Version(name)
    except InvalidVersion:
        raise OverlayError(
            f"{name!r} is no version, and no such file or folder exists. Name a version such as "
            "0.35.0, a wheel, or the folder that holds vllm/."
        ) from None
    short = version.base_version == str(version) and len(version.release) == 2
    return f"{version}.0" if short else str(version)


def _check_exists(installer: Installer, version: str) -> None:
    if installer.newest("vllm", f"=={version}"):
        return
    below = installer.newest("vllm", f"<={Version(version).public}")
    before = f"The nearest below it is {below}. " if below else ""
    raise OverlayError(
        f"The package index has no wheel of vLLM {version} for this machine. {before}"
        f"The newest is {installer.newest('vllm')}."
    )


def _archive(source: SourceTree, path: Path) -> None:
    """Copy a release's source into one zip file, so that no name from a wheel becomes a path."""
    with zipfile.ZipFile(path, "w") as archive:
        for name in *source.modules.values(), *source.metadata_files():
            if (data := source.read_bytes(name)) is not None:
                archive.writestr(name, data)
