"""Runs the `verify` command."""

import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import TextIO

from ascend_overlay.checks.child import ChildFailed, FailureKind, end_children_with_us
from ascend_overlay.checks.host import Host
from ascend_overlay.checks.report import describe_installation
from ascend_overlay.cli.status import print_status
from ascend_overlay.errors import OverlayError, print_error
from ascend_overlay.plan.command_line import CommandLine
from ascend_overlay.verify.redaction import Redactor
from ascend_overlay.verify.run import Report, Verification, in_child
from ascend_overlay.verify.verdict import HUGE

_REPORT = "ascend-overlay-verify"


def run(arguments: Namespace) -> int:
    try:
        line = CommandLine.read(arguments.words)
    except ValueError as error:
        arguments.parser.error(str(error))
    if not line.arguments:
        arguments.parser.error("name the model after `vllm serve`")
    os.environ.update(line.variables)
    end_children_with_us()
    redactor = Redactor(line, arguments.reference)
    with _create_report(arguments.report) as file:  # first, as a bad path should not cost a run
        verification = Verification(partial(in_child, arguments.timeout), print_status)
        problem = _run_to_end(verification, line, arguments)
        print_status("")
        report = verification.report | {
            "error": problem and redactor.text(problem),
            "command": redactor.command(),
            "reference": arguments.reference and redactor.text(arguments.reference),
            "warnings": [redactor.text(x) for x in verification.report.get("warnings", ())],
            **describe_installation(Host()),
        }
        print(text := json.dumps(report, indent=2), file=file)
    if arguments.json:
        print(text)
    elif not problem:
        print("\n".join(_lines(report)))
    if problem:
        print_error(OverlayError(problem))
    print(f"Wrote {file.name}, to attach to a bug report.", file=sys.stderr)
    return 0 if report["ok"] else 1


def _create_report(given: Path | None) -> TextIO:
    """Create the report's file. One that exists is never overwritten."""
    for number in count(1):
        path = given or Path(f"{_REPORT}.json" if number == 1 else f"{_REPORT}-{number}.json")
        try:
            return open(path, "x")
        except OSError as error:
            if given or not isinstance(error, FileExistsError):
                raise OverlayError(
                    f"Cannot create {path}: {error.strerror}. Name another file with --report."
                ) from None
    raise AssertionError


def _run_to_end(verification: Verification, line: CommandLine, arguments: Namespace) -> str | None:
    """Return the reason if the run ended early, and None otherwise."""
    try:
        verification.run(line.arguments, arguments.reference, arguments.context)
    except ChildFailed as failure:
        advice = " Raise --timeout if it is only slow." if failure.how is FailureKind.HUNG else ""
        return f"The run on {verification.side} stopped: {str(failure).rstrip('.')}.{advice}"
    except KeyboardInterrupt:
        return "Interrupted: nothing was compared."
    return None


def _lines(report: Report) -> Iterator[str]:
    verb = "gives" if report["ok"] else "does NOT give"
    yield f"{report['architecture']} {verb} the host's answers on {report['description']}."
    yield from (f"\n{finding}" for finding in report["findings"])
    yield f"\nMean logprob error, {report['dtype']} against the host's {report['host_dtype']}:"
    for phase, found in report["phases"].items():
        error = f"{found['mean_error']:.4f}" if found["mean_error"] < HUGE / 1e6 else "not finite"
        yield f"  {phase.replace('_', ' '):16} {error}  ({found['tokens']} tokens)"
    if layers := report["layers"]:
        largest = max(layers, key=lambda each: each["median_error"])
        yield (
            f"{len({each['name'] for each in layers})} layers were compared. The largest median "
            f"error is {largest['median_error']:.2g}, in {largest['name']}."
        )
    if not report["graphs"]:
        yield "No step was replayed from a graph."
    for title, key in ("Left out", "left_out"), ("Kernels that were passed over", "warnings"):
        if report[key]:
            yield f"\n{title}:"
            yield from (f"  - {each}" for each in report[key])
