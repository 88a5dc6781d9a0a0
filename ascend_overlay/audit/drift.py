"""Finds what became of one symbol between two releases."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

from ascend_overlay.audit.release import ReleaseSymbols
from ascend_overlay.audit.relocation import new_place, successors
from ascend_overlay.audit.similarity import diff
from ascend_overlay.version_gates.fingerprint import Fingerprint, fingerprint


class DriftKind(StrEnum):
    """The ways in which a symbol can change, gravest first. The first that holds is reported."""

    REMOVED = "removed"
    MOVED = "moved"
    UNCALLED = "uncalled"  # from `check` only
    BYPASSED = "bypassed"  # from `check` only
    SIGNATURE = "signature"
    BODY = "body"
    UNRECORDED = "unrecorded"  # from `check` only
    UNCHANGED = "unchanged"


@dataclass(frozen=True)
class Drift:
    symbol: str
    kind: DriftKind
    now: str | None = None  # where it is defined
    reachable: bool = False  # under its old name
    signature_before: str | None = None
    signature_now: str | None = None
    diff: list[str] = field(default_factory=list)
    successors: list[str] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"diff": "\n".join(self.diff)}


def classify(before: Fingerprint, now: Fingerprint) -> DriftKind:
    if now.home != before.home:
        return DriftKind.MOVED
    if now.signature != before.signature:
        return DriftKind.SIGNATURE
    return DriftKind.UNCHANGED if now.digest == before.digest else DriftKind.BODY


def trace(
    symbol: str, before: Fingerprint, old: ReleaseSymbols | None, new: ReleaseSymbols
) -> Drift:
    """Follow a symbol into the new release, and describe how it changed.

    Without `old` there is no diff and no successor, and only a move of unchanged code shows.
    """
    was = old and old.find(symbol)
    # A re-export may have been dropped, and the definition have stayed.
    place = next(filter(new.find, (symbol, before.home)), None) or new_place(before, old, new)
    now = fingerprint(new, place) if place else None
    found = new.find(place) if place else None
    if now is None or found is None:
        likely = successors(was, old, new) if old and was else []
        return Drift(
            symbol, DriftKind.REMOVED, signature_before=before.signature, successors=likely
        )
    reachable = place == symbol
    return Drift(
        symbol,
        classify(before, now) if reachable else DriftKind.MOVED,
        now=found.symbol,
        reachable=reachable,
        signature_before=before.signature,
        signature_now=now.signature,
        diff=diff(was, found) if was and now.digest != before.digest else [],
    )
