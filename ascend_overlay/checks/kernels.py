"""Takes a child through the selftest's cases, and starts another when a kernel ends one."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from ascend_overlay.checks.child import Child, ChildFailed, start

Row = dict[str, Any]

_OPENING_SECONDS = 300
# Each costs a new process, and a hang the whole timeout, so the other shapes are then left out.
_MOST_DEATHS = 2


class KernelRun:
    """One run of the selftest's cases, over as many child processes as it takes.

    `device` and `results` hold what is known so far, even once `run` has raised ChildFailed.
    """

    def __init__(self, timeout: float, progress: Callable[[Row, int, int], None]) -> None:
        """Set up a run. `progress` gets each case as it starts, its number from 1 and the total."""
        self.device: dict[str, str] = {}
        self._timeout = timeout
        self._progress = progress
        self._cases: list[Row] = []
        self._results: dict[int, Row] = {}
        self._deaths: Counter[tuple[str, str, bool]] = Counter()

    @property
    def results(self) -> list[Row]:
        return [self._results[number] for number in sorted(self._results)]

    def run(self) -> None:
        self._run_child(None)
        while waiting := self._waiting():
            self._run_child(waiting)

    def _waiting(self) -> list[int]:
        return [number for number in range(len(self._cases)) if number not in self._results]

    def _run_child(self, numbers: list[int] | None) -> None:
        with start("try_kernels", numbers) as child:
            opened = child.receive(max(self._timeout, _OPENING_SECONDS))
            self.device, self._cases = opened["device"], opened["cases"]
            for number in self._waiting():
                self._progress(self._cases[number], number + 1, len(self._cases))
                if not self._await(child, number):
                    return

    def _await(self, child: Child, number: int) -> bool:
        """Record the outcome of one case, and return whether the child can go on."""
        try:
            answer = child.receive(self._timeout)
        except ChildFailed as failure:
            self._record(number, failure.how, str(failure))
            self._count_death(_kernel(self._cases[number]))
            return False
        if "raised" in answer:
            self._record(number, "raised", answer["raised"])
            return bool(answer["usable"])
        error, allowed = answer["error"], self._cases[number]["tolerance"]
        if error <= allowed:
            self._record(number, "agrees", None, error, answer["seconds"])
        elif math.isfinite(error):
            self._record(number, "wrong", f"off by {error:.2g} (allowed: {allowed:g})", error)
        else:
            self._record(number, "wrong", "the result is not finite, or has the wrong shape")
        return True

    def _count_death(self, kernel: tuple[str, str, bool]) -> None:
        self._deaths[kernel] += 1
        if self._deaths[kernel] == _MOST_DEATHS:
            for number in self._waiting():
                if _kernel(self._cases[number]) == kernel:
                    self._record(number, "not-run", f"it crashed or hung at {_MOST_DEATHS} shapes")

    def _record(
        self,
        number: int,
        outcome: str,
        problem: str | None,
        error: float | None = None,
        seconds: float | None = None,
    ) -> None:
        case = self._cases[number]
        self._results[number] = case | {
            "ok": outcome == "agrees" or not case["documented"],
            "outcome": outcome,
            "max_error": error,
            "problem": problem,
            "seconds": seconds,
        }


def _kernel(case: Row) -> tuple[str, str, bool]:
    # Deaths at undocumented sizes must not keep the documented ones from running.
    return case["role"], case["name"], case["documented"]
