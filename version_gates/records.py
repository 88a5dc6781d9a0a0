"""Reads and writes a supported release's record, as docs/internals/patches.md specifies it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.record import OWN_PACKAGE, Patch
from ascend_overlay.version_gates.fingerprint import Fingerprint

FORMAT = 2
RECORDS = Path(__file__).parent / "records"


class UnreadableRecord(OverlayError):
    """A gate record is damaged, or of another format."""


@dataclass(frozen=True)
class Record:
    vllm: str
    torch: str
    torch_npu: str | None  # None until one is known to exist
    symbols: dict[str, Fingerprint]  # patched, subclassed or overridden
    imports: dict[str, Fingerprint]  # only imported or called, or known to bypass a patch

    def get(self, symbol: str) -> Fingerprint | None:
        return self.symbols.get(symbol) or self.imports.get(symbol)

    def to_json(self) -> dict[str, Any]:
        versions = {"vllm": self.vllm, "torch": self.torch, "torch_npu": self.torch_npu}
        sections = {"symbols": _to_json(self.symbols), "imports": _to_json(self.imports)}
        return {"format": FORMAT, **versions, **sections}


def _to_json(section: dict[str, Fingerprint]) -> dict[str, dict[str, str]]:
    return {
        symbol: {"signature": found.signature, "fingerprint": found.digest}
        | ({} if found.home == symbol else {"defined_as": found.home})
        for symbol, found in sorted(section.items())
    }


def _from_json(section: dict[str, dict[str, str]]) -> dict[str, Fingerprint]:
    return {
        symbol: Fingerprint(
            entry["signature"], entry["fingerprint"], entry.get("defined_as", symbol)
        )
        for symbol, entry in section.items()
    }


def release_of(version: str) -> str | None:
    """Return 0.35.0 for 0.35.0+empty, 0.35.0rc1 or 0.35.0.post1, and None for a dev build."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return None
    return None if parsed.is_devrelease else f"{parsed.major}.{parsed.minor}.{parsed.micro}"


def supported_releases() -> list[str]:
    """Return the releases that have a record, oldest first."""
    names = (path.stem for path in RECORDS.glob("*.json"))
    return sorted((name for name in names if release_of(name) == name), key=Version)


def load_record(release: str, folder: Path = RECORDS) -> Record:
    path = folder / f"{release}.json"
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise UnreadableRecord(
                f"{path} has format {stored['format']!r}, and this overlay reads format {FORMAT}.",
                fix="Upgrade ascend-overlay, or write it anew with "
                f"`ascend-overlay gate {release}`.",
            )
        symbols, imports = _from_json(stored["symbols"]), _from_json(stored["imports"])
        if not symbols and folder == RECORDS:  # another package may patch only torch
            raise ValueError("it lists no symbols")
        return Record(stored["vllm"], stored["torch"], stored["torch_npu"], symbols, imports)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableRecord(
            f"The gate record {path} is damaged ({type(error).__name__}: {error}).",
            fix=f"Write it anew with `ascend-overlay gate {release}`.",
        ) from None


def records_folder(patch: Patch) -> Path:
    """Return the folder in which a patch's package keeps its records."""
    return RECORDS if patch.package == OWN_PACKAGE else patch.package_folder / "gate_records"


def combined_record(release: str, index: Sequence[Patch]) -> Record:
    """Return the overlay's record of a release, merged with those of other packages."""
    record = load_record(release)
    for folder in sorted({records_folder(patch) for patch in index} - {RECORDS}):
        if (folder / f"{release}.json").exists():
            theirs = load_record(release, folder)
            symbols, imports = theirs.symbols | record.symbols, theirs.imports | record.imports
            record = replace(record, symbols=symbols, imports=imports)
    return record


def save_record(record: Record, folder: Path = RECORDS) -> Path:
    path = folder / f"{record.vllm}.json"
    draft = path.with_suffix(".draft")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(record.to_json(), indent=2) + "\n")
        draft.replace(path)
    except OSError as error:
        raise OverlayError(f"Cannot write {path}: {error}. Name a folder with --output.") from None
    return path
