"""Defines the error that users are meant to read, and prints it."""

import difflib
import sys
from collections.abc import Iterable
from types import TracebackType


class OverlayError(Exception):
    """An error that the user can put right. Its message says what was found and what to do.

    It is no ImportError or ValueError: vLLM would swallow the first, and pydantic bury the second.
    """

    def __init__(self, *args: object, fix: str = "") -> None:
        """Pass what to do as `fix`, where `doctor` should show it apart from the problem."""
        self.problem = " ".join(map(str, args))
        super().__init__(*([f"{self.problem} {fix}"] if fix else args))
        self.fix = fix


def nearest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence that suggests what a mistyped name meant, or an empty string."""
    matches = difflib.get_close_matches(name, list(known), n=3, cutoff=cutoff)
    return f" Did you mean {' or '.join(matches)}?" if matches else ""


def print_error(error: OverlayError) -> None:
    print(f"ascend-overlay: {error}", file=sys.stderr)


class _ExceptHook:
    def __init__(self) -> None:
        self._fallback = sys.excepthook

    def __call__(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        cause: BaseException | None = error
        while cause is not None and not isinstance(cause, OverlayError):
            cause = cause.__cause__
        if cause is None:
            self._fallback(kind, error, trace)
        else:
            print_error(cause)


def hide_tracebacks() -> None:
    """Print an uncaught OverlayError as its message alone. Other errors keep their traceback."""
    if not isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = _ExceptHook()
