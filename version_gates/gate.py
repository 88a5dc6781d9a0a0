"""Decides whether the overlay runs on a given vLLM, and as which release."""

from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.record import Patch
from ascend_overlay.settings import ASSUME_VLLM
from ascend_overlay.version_gates.fingerprint import Fingerprint, fingerprint, signature
from ascend_overlay.version_gates.records import (
    Record,
    combined_record,
    release_of,
    supported_releases,
)
from ascend_overlay.version_gates.source import Folder, SourceTree
from ascend_overlay.version_gates.symbols import Symbols


class Admission(NamedTuple):
    version: str  # as vLLM gives it
    release: str  # the record that stands for it
    warning: str | None = None


def installed_vllm() -> Folder | None:
    """Return the vLLM that `import vllm` would load, or None. A bare folder does not count."""
    spec = find_spec("vllm")
    return Folder(Path(spec.origin).parent.parent) if spec and spec.origin else None


def admit(source: SourceTree, index: Sequence[Patch], assume: str | None) -> Admission:
    version = source.version() or "of unknown version"
    supported = supported_releases()
    assumed = assume and release_of(assume)
    if assume and assumed not in supported:
        raise OverlayError(
            f"{ASSUME_VLLM}={assume!r} names no supported release.",
            fix=f"Use one of {', '.join(supported)}, or unset it.",
        )
    if (release := release_of(version)) in supported:
        return Admission(version, str(release))

    changes = changes_by_release(Symbols(source), index)
    closest = min(changes, key=lambda name: len(changes[name]))
    if not changes[closest]:
        warning = (
            f"vLLM {version} is not a supported release, but all the code that the overlay "
            f"patches or subclasses matches {closest}. Running it as {closest}."
        )
        return Admission(version, closest, warning)
    if assumed:
        warning = (
            f"Running the unsupported vLLM {version} as {assumed}, as {ASSUME_VLLM} asks. "
            f"{_affected(index, assumed, changes[assumed])}"
        )
        return Admission(version, assumed, warning)
    raise OverlayError(
        f"vLLM {version} is not supported.",
        fix=f"Supported: {', '.join(supported)}. "
        f"{_affected(index, closest, changes[closest])} Run `pip install vllm=={supported[-1]}`, "
        f"or set {ASSUME_VLLM}={closest} to try it at your own risk.",
    )


def changes_by_release(symbols: Symbols, index: Sequence[Patch]) -> dict[str, set[str]]:
    """Map each supported release, newest first, to the symbols that differ from its record."""
    records = {name: combined_record(name, index) for name in reversed(supported_releases())}
    recorded = {symbol for record in records.values() for symbol in record.symbols}
    prints = {symbol: fingerprint(symbols, symbol) for symbol in recorded}
    return {name: set(_changed(symbols, prints, record, index)) for name, record in records.items()}


def _changed(
    symbols: Symbols,
    prints: Mapping[str, Fingerprint | None],
    record: Record,
    index: Sequence[Patch],
) -> Iterator[str]:
    from ascend_overlay.version_gates.footprint import declared_uses  # few starts need it

    for symbol, recorded in record.symbols.items():
        found = prints[symbol]
        if not found or (found.digest, found.home) != (recorded.digest, recorded.home):
            yield symbol
    for symbol, recorded in record.imports.items():
        if (
            not (imported := symbols.find(symbol))
            or signature(symbols, imported) != recorded.signature
        ):
            yield symbol
    # Nothing vouches for the targets of a package that has no record.
    for patch in index:
        if patch.covers(record.vllm):
            yield from {use.symbol for use in declared_uses(patch, symbols)} - record.symbols.keys()


def _affected(index: Sequence[Patch], release: str, changed: set[str]) -> str:
    patches = [p for p in index if p.covers(release) and changed.intersection(p.watched_symbols())]
    subclassed = changed.difference(*(patch.watched_symbols() for patch in patches))
    classes = sorted({symbol.split(":")[1].split(".")[0] for symbol in subclassed})
    named = ", ".join(patch.label for patch in patches)
    sentence = f"Patches affected, against {release}: {named or 'none'}"
    return sentence + (f"; changed under the runner: {', '.join(classes)}." if classes else ".")
