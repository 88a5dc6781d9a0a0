"""Reads a vLLM release's files from a folder or a wheel."""

import os
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path, PurePosixPath

from ascend_overlay.errors import OverlayError

MAX_FILE_BYTES = 16 * 2**20  # vLLM's largest Python file is under 1 MiB
MAX_SOURCE_BYTES = 512 * 2**20  # all of them come to 61 MiB
MAX_WHEEL_BYTES = 2 * 2**30
MAX_FILES = 100_000
_VERSION = re.compile(r"""^__version__\b.*=\s*['"]([^'"]+)['"]""", re.MULTILINE)
_METADATA_VERSION = re.compile(r"^Version:\s*(\S+)", re.MULTILINE)
_TORCH_PIN = re.compile(r"""(?:^|[\s"'])torch\s*==\s*(\d+(?:\.\d+)*)""")


class SourceTree(ABC):
    def __init__(self, path: Path, package: str = "vllm") -> None:
        self.path = path
        self._package = package
        self._contents: dict[str, bytes] = {}
        self._bytes_read = 0

    @abstractmethod
    def _has(self, name: str) -> bool: ...

    @abstractmethod
    def _read(self, name: str) -> bytes:
        """Return at most MAX_FILE_BYTES + 1 bytes of a file that exists."""

    @abstractmethod
    def _package_files(self) -> Iterable[str]: ...

    @abstractmethod
    def metadata_files(self) -> list[str]: ...

    @cached_property
    def modules(self) -> dict[str, str]:
        """Map each module of the package to its file."""
        names = sorted(islice(self._package_files(), MAX_FILES + 1))
        if len(names) > MAX_FILES:
            raise self._oversized(f"holds over {MAX_FILES:,} files")
        stems = {name: name[:-3].removesuffix("/__init__") for name in names if name[-3:] == ".py"}
        return {stem.replace("/", "."): name for name, stem in stems.items() if "." not in stem}

    def file_of(self, module: str) -> str | None:
        # In site-packages other projects lie beside the package. In its wheel they do not.
        if module.partition(".")[0] != self._package:
            return None
        stem = module.replace(".", "/")
        return next(filter(self._has, (f"{stem}/__init__.py", f"{stem}.py")), None)

    def read(self, name: str) -> str | None:
        data = self.read_bytes(name)
        return None if data is None else data.decode("utf-8-sig", errors="replace")

    def read_bytes(self, name: str) -> bytes | None:
        if name in self._contents:
            return self._contents[name]
        if not self._has(name):
            return None
        data = self._read(name)
        if len(data) > MAX_FILE_BYTES:
            raise self._oversized(f"holds a file of over {MAX_FILE_BYTES >> 20} MiB, {name}")
        self._bytes_read += len(data)
        if self._bytes_read > MAX_SOURCE_BYTES:
            raise self._too_much_source()
        self._contents[name] = data
        return data

    def version(self) -> str | None:
        # The package's own word comes first: a checkout may shadow another vLLM's metadata.
        return self._search(_VERSION, ["vllm/_version.py"]) or self._search(
            _METADATA_VERSION, self.metadata_files()
        )

    def torch_version(self) -> str | None:
        return self._search(_TORCH_PIN, [*self.metadata_files(), "pyproject.toml"])

    def _search(self, pattern: re.Pattern[str], names: list[str]) -> str | None:
        matches = (pattern.search(self.read(name) or "") for name in names)
        return next((match[1] for match in matches if match), None)

    def _too_much_source(self) -> OverlayError:
        return self._oversized(f"holds over {MAX_SOURCE_BYTES >> 20} MiB of Python")

    def _oversized(self, how: str) -> OverlayError:
        return OverlayError(
            f"{self.path} {how}.", fix="No vLLM release is so large: check what this is."
        )


class Folder(SourceTree):
    """A folder that holds `vllm/`: site-packages, a checkout or an unpacked wheel."""

    def _has(self, name: str) -> bool:
        return os.path.isfile(f"{self.path}/{name}")

    def _read(self, name: str) -> bytes:
        try:
            with open(f"{self.path}/{name}", "rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, MAX_FILE_BYTES) + 1)
        except OSError as error:
            raise OverlayError(f"Cannot read {name} in {self.path}: {error.strerror}.") from None

    def _package_files(self) -> Iterator[str]:
        seen = set()  # links are followed, and may lead in a circle
        root = f"{self.path}/"
        for folder, inner, names in os.walk(root + self._package, followlinks=True):
            status = os.stat(folder)
            if (status.st_dev, status.st_ino) in seen:
                inner.clear()
                continue
            seen.add((status.st_dev, status.st_ino))
            inner[:] = [name for name in inner if name != "__pycache__"]
            yield from (f"{folder.removeprefix(root)}/{name}" for name in names)

    def metadata_files(self) -> list[str]:
        found = sorted(self.path.glob("vllm-*.dist-info"))
        return [f"{folder.name}/METADATA" for folder in found] + ["PKG-INFO"]


class Wheel(SourceTree):
    """A wheel that is read in place, so that no path inside it ever reaches the disk."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            if path.stat().st_size > MAX_WHEEL_BYTES:
                raise self._oversized(f"is over {MAX_WHEEL_BYTES >> 30} GiB")
            self._archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
            raise self._damaged(error) from None
        self._sizes = {entry.filename: entry.file_size for entry in self._archive.infolist()}
        if sum(self._sizes[name] for name in self.modules.values()) > MAX_SOURCE_BYTES:
            raise self._too_much_source()
        for name in self._sizes:
            if name.startswith("/") or (".." in name and ".." in PurePosixPath(name).parts):
                raise self._damaged(f"the path {name!r} leads out of it")

    def _has(self, name: str) -> bool:
        return name in self._sizes

    def _read(self, name: str) -> bytes:
        try:
            with self._archive.open(name) as file:
                return file.read(MAX_FILE_BYTES + 1)
        except Exception as error:  # each method of compression has errors of its own
            raise self._damaged(error) from None

    def _package_files(self) -> Iterator[str]:
        return (name for name in self._sizes if name.startswith(f"{self._package}/"))

    def metadata_files(self) -> list[str]:
        pattern = re.compile(r"vllm-[^/]+\.dist-info/METADATA")
        return [name for name in self._sizes if pattern.fullmatch(name)]

    def _damaged(self, error: object) -> OverlayError:
        return OverlayError(
            f"{self.path} is not a readable wheel ({error}). Delete it, and download it again."
        )
