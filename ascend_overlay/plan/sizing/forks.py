"""Runs functions in forks of this process, as a simulated card serves one process for its life."""

import multiprocessing
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import cloudpickle  # type: ignore[import-untyped]

from ascend_overlay.checks.child import describe
from ascend_overlay.errors import OverlayError


class Fault(NamedTuple):
    """Describes an error, which may not survive pickling itself."""

    message: str
    is_refusal: bool  # and no crash

    @classmethod
    def of(cls, error: Exception) -> "Fault":
        if isinstance(error, ForkFailed):
            return error.fault
        if not isinstance(error, OverlayError):
            traceback.print_exception(error)
        return cls(describe(error), isinstance(error, OverlayError | ValueError))


class ForkFailed(Exception):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


class Fork:
    """Calls `function` in a fork, once for each `send`."""

    def __init__(self, function: Callable[..., object]) -> None:
        context = multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(function, theirs))
        self._process.start()
        theirs.close()

    def send(self, *arguments: object) -> None:
        self.pipe.send_bytes(cloudpickle.dumps(arguments))

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.pipe.close()


def answers(forks: list[Fork]) -> list[Any]:
    """Return each fork's answer. The first fault raises, as others may be waiting for that fork."""
    found: dict[object, Any] = {}
    while waiting := [fork.pipe for fork in forks if fork.pipe not in found]:
        pipe = wait(waiting)[0]
        assert isinstance(pipe, Connection)
        try:
            found[pipe] = pipe.recv()
        except (EOFError, ConnectionError):
            found[pipe] = Fault("The simulating process died, perhaps for lack of memory.", False)
        if isinstance(found[pipe], Fault):
            raise ForkFailed(found[pipe])
    return [found[fork.pipe] for fork in forks]


def _serve(function: Callable[..., object], pipe: Connection) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    while parent.sentinel not in wait([pipe, parent.sentinel]):
        try:
            answer = cloudpickle.dumps(function(*pipe.recv()))
        except Exception as error:
            answer = cloudpickle.dumps(Fault.of(error))
        pipe.send_bytes(answer)
