"""Defines the result of one of `doctor`'s checks."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from ascend_overlay.errors import OverlayError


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


def refused(name: str, error: OverlayError) -> Check:
    """Return the failed check for an error. With no separate fix, its message serves as both."""
    return failed(name, sentence(error.problem), error.fix or error.problem)


def sentence(text: object) -> str:
    return f"{str(text).rstrip('. ')}."
