"""Runs a generator of `in_child` in a process of its own, which may abort or hang."""

import json
import os
import resource
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import StrEnum
from importlib import import_module
from typing import IO, Any

from ascend_overlay.errors import OverlayError
from ascend_overlay.settings import SWITCH

_TASKS = "ascend_overlay.checks.in_child"
_EXIT_SECONDS = 10  # a process that is stuck in a driver outlives even SIGKILL
_TAIL_BYTES = 8192
_LONGEST_MESSAGE = 1000


class FailureKind(StrEnum):
    RAISED = "raised"
    CRASHED = "crashed"
    HUNG = "hung"


class ChildFailed(Exception):
    """The child process gave no answer."""

    def __init__(self, how: FailureKind, message: str) -> None:
        super().__init__(message)
        self.how = how


class Child:
    def __init__(self, process: "subprocess.Popen[bytes]", pipe: int, output: IO[bytes]) -> None:
        self._process = process
        self._pipe = pipe
        self._output = output
        self._unread = b""

    def receive(self, timeout: float) -> Any:
        """Return the next value that the task yields, or raise ChildFailed."""
        while b"\n" not in self._unread:
            if not select.select([self._pipe], [], [], timeout)[0]:
                raise ChildFailed(FailureKind.HUNG, f"no answer in {timeout:g} s")
            if not (data := os.read(self._pipe, 1 << 16)):
                raise ChildFailed(FailureKind.CRASHED, self._ending())
            self._unread += data
        line, _, self._unread = self._unread.partition(b"\n")
        message = json.loads(line)
        if "raised" in message:
            raise ChildFailed(FailureKind.RAISED, message["raised"])
        return message["value"]

    def _ending(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        code = self._process.returncode or 0
        names = {-number: number.name for number in signal.Signals}
        ending = f"died of {names[code]}" if code in names else f"ended with status {code}"
        last_line = self._last_line()
        return f"the process {ending}" + (f" ({last_line})" if last_line else "")

    def _last_line(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        tail = os.pread(self._output.fileno(), _TAIL_BYTES, max(0, size - _TAIL_BYTES))
        lines = [line.strip() for line in tail.decode(errors="replace").splitlines()]
        # After an uncaught C++ exception, its message is followed by a backtrace.
        telling = [line for line in lines if line.startswith("what():")] or list(
            filter(None, lines)
        )
        return telling[-1].removeprefix("what():").strip()[:_LONGEST_MESSAGE] if telling else ""


@contextmanager
def start(task: str, *arguments: Any, overlay_on: bool = False) -> Iterator[Child]:
    # Answers have a pipe to themselves: CANN and vLLM write to standard output.
    reading, writing = os.pipe()
    code = f"from {__name__} import _serve; _serve()"
    with tempfile.TemporaryFile() as output, open(reading, "rb"):
        with open(writing, "wb"):
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, str(writing), task, json.dumps(arguments)],
                env=os.environ | {SWITCH: str(int(overlay_on))},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[writing],
                process_group=0,  # so that its own children end with it
            )
        try:
            yield Child(process, reading, output)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)


def end_children_with_us() -> None:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that no hung child outlives us and keeps its card."""
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def ask(task: str, timeout: float, overlay_on: bool = False) -> Any:
    """Run a task that yields one value in a child process, and return that value."""
    with start(task, overlay_on=overlay_on) as child:
        return child.receive(timeout)


def describe(error: BaseException) -> str:
    """Describe an error in one line, with the root cause that torch's messages bury."""
    first = error
    while first.__cause__ is not None:
        first = first.__cause__
    if isinstance(error, OverlayError):
        return str(error)
    line = _one_line(error)
    return line if first is error else f"{line.rstrip('.')}; caused by {_one_line(first)}"


def _one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())[:_LONGEST_MESSAGE]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pipe, task, arguments = sys.argv[1:]
    os.set_inheritable(int(pipe), False)
    with open(int(pipe), "w") as answers:

        def send(message: Mapping[str, Any]) -> None:
            print(json.dumps(message), file=answers, flush=True)

        try:
            module, _, name = task.rpartition(":")  # a task elsewhere is "module:name"
            for value in getattr(import_module(module or _TASKS), name)(*json.loads(arguments)):
                send({"value": value})
        except Exception as error:
            send({"raised": describe(error)})
