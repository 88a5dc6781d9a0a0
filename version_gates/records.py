"""The stored record of a supported release. docs/patches.md specifies the format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from ascend_overlay.errors import OverlayError
from ascend_overlay.version_gates.fingerprint import Fingerprint

FORMAT = 1
RECORDS = Path(__file__).parent / "records"


@dataclass(frozen=True)
class Record:
    vllm: str
    torch: str
    torch_npu: str
    symbols: dict[str, Fingerprint]

    def to_json(self) -> dict[str, Any]:
        symbols = {
            symbol: {"signature": found.signature, "fingerprint": found.digest}
            for symbol, found in sorted(self.symbols.items())
        }
        versions = {"vllm": self.vllm, "torch": self.torch, "torch_npu": self.torch_npu}
        return {"format": FORMAT, **versions, "symbols": symbols}


def release_of(version: str) -> str | None:
    """0.35.0 for 0.35.0+empty, 0.35.0rc1 or 0.35.0.post1. A development build is no release."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        return None
    return None if parsed.is_devrelease else f"{parsed.major}.{parsed.minor}.{parsed.micro}"


def supported_releases() -> list[str]:
    """Oldest first."""
    names = (path.stem for path in RECORDS.glob("*.json"))
    return sorted((name for name in names if release_of(name) == name), key=Version)


def load_record(release: str, folder: Path = RECORDS) -> Record:
    path = folder / f"{release}.json"
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise OverlayError(
                f"{path} has format {stored['format']!r}, and this overlay reads format {FORMAT}. "
                "Upgrade ascend-overlay."
            )
        symbols = {
            symbol: Fingerprint(entry["signature"], entry["fingerprint"])
            for symbol, entry in stored["symbols"].items()
        }
        if not symbols:
            raise ValueError("it lists no symbols")
        return Record(stored["vllm"], stored["torch"], stored["torch_npu"], symbols)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise OverlayError(
            f"The gate record {path} is damaged ({type(error).__name__}: {error}). "
            f"Write it anew with `ascend-overlay gate {release}`."
        ) from None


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
