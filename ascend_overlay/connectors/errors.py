"""Describes why a KV transfer did not complete."""

from dataclasses import dataclass
from enum import Enum, auto

from ascend_overlay.logger import logger


class TransferFailureKind(Enum):
    ERROR = auto()
    CANCELLED = auto()  # the request ended, so nothing is counted or reported
    STALLED = auto()  # the pool stopped answering, so the scheduler backs off


@dataclass(frozen=True)
class TransferFailure:
    """The outcome of a transfer that did not complete. Workers send it to their scheduler."""

    reason: str  # completes the sentence "it failed, as ..."
    kind: TransferFailureKind = TransferFailureKind.ERROR

    def __str__(self) -> str:
        return self.reason

    @property
    def is_cancelled(self) -> bool:
        return self.kind is TransferFailureKind.CANCELLED


# Wire version 1 marks a cancellation by this text, so it must not be reworded.
CANCELLED = TransferFailure("the request ended first", TransferFailureKind.CANCELLED)


class TransferError(Exception):
    """Fails one transfer, and never the engine."""

    def __init__(self, failure: TransferFailure | str) -> None:
        super().__init__(failure)
        self.failure = TransferFailure(failure) if isinstance(failure, str) else failure


def failure_of(error: BaseException) -> TransferFailure:
    """Convert an exception to a TransferFailure, and log its traceback if it was unexpected."""
    if isinstance(error, TransferError):
        return error.failure
    logger.error("A KV transfer met an unexpected error.", exc_info=error)
    return TransferFailure(repr(error))
