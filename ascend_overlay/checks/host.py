"""Finds the driver, CANN and NNAL where Huawei's installers put them, and loads none of them."""

import ctypes.util
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ascend_overlay.environment import sign_of_ascend

CANN_HOME = "ASCEND_HOME_PATH"
CANN_OPERATORS = "ASCEND_OPP_PATH"
NNAL_HOME = "ATB_HOME_PATH"


@dataclass(frozen=True)
class Host:
    root: Path = Path("/")
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)

    def sign_of_ascend(self) -> str | None:
        return sign_of_ascend(self.root, self.environ)

    def card_nodes(self) -> list[Path]:
        return sorted(self.root.glob("dev/davinci[0-9]*"))

    def driver_folder(self) -> Path | None:
        recorded = _read_keys(self.root / "etc/ascend_install.info")
        prefixes = [recorded.get("driver_install_path_param"), self.root / "usr/local/Ascend"]
        return _first(Path(prefix, "driver") for prefix in prefixes if prefix)

    def driver_version(self) -> str | None:
        folder = self.driver_folder()
        return _read_keys(folder / "version.info").get("version") if folder else None

    def cann_script(self) -> Path | None:
        # CANN 8.5 moved from ascend-toolkit/ to cann/.
        names = "cann/set_env.sh", "ascend-toolkit/set_env.sh"
        named = [Path(home, "set_env.sh")] if (home := self.environ.get(CANN_HOME)) else []
        return _first([*named, *(prefix / name for prefix in self.prefixes() for name in names)])

    def cann_version(self) -> str | None:
        if not (home := self.environ.get(CANN_HOME)):
            return None
        info = Path(home, f"{os.uname().machine}-linux", "ascend_toolkit_install.info")
        return _read_keys(info).get("version")

    def nnal_script(self) -> Path | None:
        return _first(prefix / "nnal/atb/set_env.sh" for prefix in self.prefixes())

    def nnal_version(self) -> str | None:
        """Read NNAL's version from its path.

        ATB_HOME_PATH is nnal/atb/latest/atb/cxx_abi_N, and `latest` links to the version.
        """
        parts = Path(os.path.realpath(self.environ.get(NNAL_HOME) or "/")).parts
        return parts[-3] if len(parts) > 3 and parts[-3][0].isdigit() else None

    def prefixes(self) -> list[Path]:
        """Return the install prefixes: those recorded, then the defaults for root and others."""
        own = Path(self.environ.get("HOME") or os.path.expanduser("~"), "Ascend")
        recorded = (
            _read_keys(folder / "ascend_cann_install.info").get("install_path")
            for folder in (self.root / "etc/Ascend", own)
        )
        found = [*map(Path, filter(None, recorded)), self.root / "usr/local/Ascend", own]
        return list(dict.fromkeys(found))

    def library(self, name: str) -> Path | None:
        """Return the file that the dynamic loader would find for lib`name`.so."""
        folders = filter(None, self.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
        found = _first(Path(folder, f"lib{name}.so") for folder in folders)
        known = found or ctypes.util.find_library(name)
        return Path(known) if known else None


def _first(paths: Iterable[Path]) -> Path | None:
    # Not Path.exists, which raises inside a folder that this user may not enter.
    return next(filter(os.path.exists, paths), None)


def _read_keys(file: Path) -> dict[str, str]:
    try:
        lines = file.read_text(errors="replace").splitlines()
    except OSError:
        return {}
    pairs = (line.partition("=") for line in lines)
    return {key.strip().lower(): value.strip() for key, _, value in pairs}
