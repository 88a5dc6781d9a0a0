"""Asks the package index through pip or uv, so that the site's index, proxy and trust hold."""

import re
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from importlib.machinery import PathFinder
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ascend_overlay.errors import OverlayError
from ascend_overlay.version_gates.source import Folder, SourceTree, Wheel

_WHEELS_ONLY = "--only-binary", ":all:"  # building an sdist would run its code
_QUESTION_SECONDS = 120


class Installer(ABC):
    def __init__(self, *program: str) -> None:
        self._program = program

    @abstractmethod
    def newest(self, project: str, specifier: str = "") -> str | None:
        """Return the newest matching version. Raise if the index has no answer for the project."""

    @abstractmethod
    def fetch(self, version: str, folder: Path) -> SourceTree: ...

    def _ask(self, *arguments: str, given: str = "") -> "subprocess.CompletedProcess[str]":
        command = [*self._program, *arguments, *_WHEELS_ONLY]
        try:
            return subprocess.run(
                command, input=given, capture_output=True, text=True, timeout=_QUESTION_SECONDS
            )
        except subprocess.TimeoutExpired:
            raise _unreachable(f"no answer in {_QUESTION_SECONDS} s") from None

    def _download(self, version: str, *arguments: str) -> None:
        command = [*self._program, *arguments, "--no-deps", *_WHEELS_ONLY, f"vllm=={version}"]
        # Its progress goes to standard error, which leaves standard output to JSON.
        if subprocess.run(command, stdout=sys.__stderr__, check=False).returncode:
            raise OverlayError(
                f"Could not fetch vLLM {version}; the installer's reason is above. Try again, or "
                "name a wheel that you have downloaded."
            )


class _Pip(Installer):
    def newest(self, project: str, specifier: str = "") -> str | None:
        answer = self._ask("index", "versions", "--pre", project)
        listed = re.search(r"^Available versions: (.+)", answer.stdout, re.MULTILINE)
        if listed is None:
            raise _unreachable(answer.stderr)
        matching = SpecifierSet(specifier).filter(listed[1].split(", "), prereleases=True)
        return max(matching, key=Version, default=None)

    def fetch(self, version: str, folder: Path) -> SourceTree:
        self._download(version, "download", "--dest", str(folder))
        return Wheel(next(folder.glob("*.whl")))


class _Uv(Installer):
    def newest(self, project: str, specifier: str = "") -> str | None:
        options = "--no-deps", "--quiet", "--prerelease=allow", "--python", sys.executable
        answer = self._ask("pip", "compile", "-", *options, given=project + specifier)
        if pin := re.search(rf"^{project}==(\S+)", answer.stdout, re.MULTILINE):
            return pin[1]
        # Status 1 is for no match, and also for an index that does not list the project at all.
        if answer.returncode == 1 and specifier and self.newest(project):
            return None
        raise _unreachable(answer.stderr)

    def fetch(self, version: str, folder: Path) -> SourceTree:
        # uv has no command that only downloads.
        options = "--python", sys.executable, "--target", str(folder)
        self._download(version, "pip", "install", *options)
        return Folder(folder)


def find_installer() -> Installer:
    # Not `find_spec`: setuptools' import hook takes a search for pip as a sign to switch itself
    # off, and importing vLLM then fails in this process.
    if PathFinder.find_spec("pip"):
        # Without -P it would import from the current folder, which may be the inspected checkout.
        return _Pip(sys.executable, "-P", "-m", "pip")
    if PathFinder.find_spec("uv"):
        return _Uv(sys.executable, "-P", "-m", "uv")
    if uv := shutil.which("uv"):
        return _Uv(uv)
    raise OverlayError("Asking the package index needs pip or uv. Install one, or name a wheel.")


def _unreachable(output: str) -> OverlayError:
    reason = (output.strip().splitlines() or ["no reason given"])[-1].strip()
    return OverlayError(
        f"The package index gives no answer ({reason}). Check the network and the settings of pip "
        "or uv. Without them, name a wheel or a folder, and add --offline."
    )
