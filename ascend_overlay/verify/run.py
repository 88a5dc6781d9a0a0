"""Takes the card and then the host through their tasks, and gathers the report."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from ascend_overlay.checks import child
from ascend_overlay.settings import DEVICE
from ascend_overlay.verify.verdict import LayerError, Limits, TokenError, judge

Report = dict[str, Any]
# Runs the task of `engines` with this name on these arguments, and gives what it yields.
RunTask = Callable[[str, Sequence[object]], Iterator[str | Report]]

_LAST_RESULT = {"on_card": "for_host", "on_host": "errors"}


class Verification:
    """One run of `verify`. `report` holds what is known so far, even once `run` has raised."""

    def __init__(self, run_task: RunTask, progress: Callable[[str], None]) -> None:
        self._run_task, self._progress = run_task, progress
        self.report: Report = {
            "ok": False,
            "findings": [],
            **dict.fromkeys(("device", "description", "mean_error", "first_layer_off")),
        }
        self.side = "the device"  # on which it is running

    def run(self, words: Sequence[str], reference: str | None, context: int) -> None:
        report = self.report
        with tempfile.TemporaryDirectory(prefix="ascend-overlay-verify-") as folder:
            self._progress("Importing vLLM for the device")
            for_host = self._follow("on_card", words, reference, context, folder)
            self.side = "the host"
            self._progress("Importing vLLM for the host")
            layers, tokens = self._follow("on_host", words, reference, for_host, folder)
        limits = Limits.of(report["dtype"], report["quantized"])
        report |= judge([LayerError(*x) for x in layers], [TokenError(*x) for x in tokens], limits)

    def _follow(self, task: str, *arguments: object) -> Any:
        for message in self._run_task(task, arguments):
            if isinstance(message, str):
                self._progress(message)
            else:
                self.report |= message
        return self.report.pop(_LAST_RESULT[task])


def in_child(timeout: float, task: str, arguments: Sequence[object]) -> Iterator[str | Report]:
    """Run a task in a new process, as a process has one device for its life."""
    variables = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1"}
    if task == "on_host":  # whose step may take far longer than vLLM allows a card's
        variables |= {DEVICE: "cpu", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": str(int(timeout) + 1)}
    name = f"ascend_overlay.verify.engines:{task}"
    with (
        mock.patch.dict(os.environ, variables),
        child.start(name, *arguments, overlay_on=True) as running,
    ):
        while True:
            yield (message := running.receive(timeout))
            if isinstance(message, dict) and _LAST_RESULT[task] in message:
                return
