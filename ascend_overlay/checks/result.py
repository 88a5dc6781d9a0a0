"""One finding of `doctor`."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any


class Status(StrEnum):
    OK = "ok"
    NOTE = "note"  # worth knowing, but no bar to serving
    SKIPPED = "skipped"  # not needed here, or waiting for another check to pass
    FAILED = "failed"


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    fix: str = ""

    @property
    def ok(self) -> bool:
        return self.status is not Status.FAILED

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "ok": self.ok} | asdict(self)


def passed(name: str, detail: str) -> Check:
    return Check(name, Status.OK, detail)


def noted(name: str, detail: str, fix: str) -> Check:
    return Check(name, Status.NOTE, detail, fix)


def skipped(name: str, detail: str) -> Check:
    return Check(name, Status.SKIPPED, detail)


def failed(name: str, detail: str, fix: str) -> Check:
    return Check(name, Status.FAILED, detail, fix)


def refused(name: str, error: Exception) -> Check:
    """From an OverlayError, whose first sentence is the finding and whose rest is the advice."""
    finding, _, advice = str(error).partition(". ")
    return failed(name, sentence(finding), advice or finding)


def sentence(text: object) -> str:
    return f"{str(text).rstrip('. ')}."
