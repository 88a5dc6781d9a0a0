"""Read-only views of a vLLM release's files: a folder or a wheel."""

import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from pathlib import Path

from ascend_overlay.errors import OverlayError

MAX_FILE_BYTES = 16 * 2**20  # vLLM's largest Python file is under 1 MiB
_VERSION = re.compile(r"""^__version__\b.*=\s*['"]([^'"]+)['"]""", re.MULTILINE)
_METADATA_VERSION = re.compile(r"^Version:\s*(\S+)", re.MULTILINE)
_TORCH_PIN = re.compile(r"""(?:^|[\s"'])torch\s*==\s*(\d+(?:\.\d+)*)""")


class Source(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path

    @abstractmethod
    def _read(self, name: str) -> bytes | None:
        """At most MAX_FILE_BYTES + 1 bytes of a file, or None if there is none."""

    @abstractmethod
    def _metadata_files(self) -> list[str]: ...

    def read(self, name: str) -> str | None:
        data = self._read(name)
        if data is None:
            return None
        if len(data) > MAX_FILE_BYTES:
            raise OverlayError(
                f"{name} in {self.path} is over {MAX_FILE_BYTES >> 20} MiB, which no vLLM source "
                "file is. Check that this is a vLLM release."
            )
        return data.decode("utf-8-sig", errors="replace")

    def version(self) -> str | None:
        # The package's own word comes first: a checkout may shadow another vLLM's metadata.
        return self._search(_VERSION, ["vllm/_version.py"]) or self._search(
            _METADATA_VERSION, self._metadata_files()
        )

    def torch_version(self) -> str | None:
        return self._search(_TORCH_PIN, [*self._metadata_files(), "pyproject.toml"])

    def _search(self, pattern: re.Pattern[str], names: list[str]) -> str | None:
        matches = (pattern.search(self.read(name) or "") for name in names)
        return next((match[1] for match in matches if match), None)


class Folder(Source):
    """A folder that holds `vllm/`: site-packages, a checkout or an unpacked wheel."""

    def _read(self, name: str) -> bytes | None:
        if not (self.path / name).is_file():
            return None
        with (self.path / name).open("rb") as file:
            return file.read(MAX_FILE_BYTES + 1)

    def _metadata_files(self) -> list[str]:
        found = sorted(self.path.glob("vllm-*.dist-info"))
        return [f"{folder.name}/METADATA" for folder in found] + ["PKG-INFO"]


class Wheel(Source):
    """Read in place, so that no path inside it ever reaches the disk."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            self._archive = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, OSError) as error:
            raise self._damaged(error) from None

    def _read(self, name: str) -> bytes | None:
        try:
            with self._archive.open(name) as file:
                return file.read(MAX_FILE_BYTES + 1)
        except KeyError:
            return None
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise self._damaged(error) from None

    def _metadata_files(self) -> list[str]:
        pattern = re.compile(r"vllm-[^/]+\.dist-info/METADATA")
        return [name for name in self._archive.namelist() if pattern.fullmatch(name)]

    def _damaged(self, error: Exception) -> OverlayError:
        return OverlayError(f"{self.path} is not a readable wheel ({error}). Download it again.")
