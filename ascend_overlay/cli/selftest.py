"""Runs the `selftest` command."""

import json
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ascend_overlay.checks.child import ChildFailed, end_children_with_us
from ascend_overlay.checks.host import Host
from ascend_overlay.checks.kernels import KernelRun, Row
from ascend_overlay.checks.report import build_report
from ascend_overlay.cli.status import print_status
from ascend_overlay.errors import OverlayError, print_error

_ABOUT_TIMES = (
    "\nms is the median time of a kernel's small trials. Compare it only within a role. A time "
    "from a simulator means nothing for a card."
)


def run(arguments: Namespace) -> int:
    _write(arguments.report, "", "a")  # a bad path should not cost a whole run
    end_children_with_us()
    kernels = KernelRun(arguments.timeout, _print_progress)
    error = _run_to_end(kernels)
    print_status("")
    report = build_report(kernels, error, Host())
    text = json.dumps(report, indent=2)
    try:
        if arguments.json:
            print(text, flush=True)
        elif report["kernels"]:
            _print_results(report)
    finally:  # also when a reader such as `head` has left
        _write(arguments.report, text + "\n", "w")
    if error:
        print_error(OverlayError(error))
    print(f"Wrote {arguments.report}, to attach to a bug report.", file=sys.stderr)
    return 0 if report["ok"] else 1


def _run_to_end(kernels: KernelRun) -> str | None:
    """Run every case. Return the reason if the run ended early, and None otherwise."""
    print_status("Opening the device")
    try:
        kernels.run()
    except ChildFailed as failure:
        reason = f"The device cannot be opened: {str(failure).rstrip('.')}."
        advice = "`ascend-overlay doctor` says what is missing."
        return reason if advice in reason else f"{reason} {advice}"
    except KeyboardInterrupt:
        return "Interrupted: the report holds the kernels that had run."
    return None


def _write(path: Path, text: str, mode: str) -> None:
    try:
        with open(path, mode) as file:
            file.write(text)
    except OSError as error:
        raise OverlayError(
            f"Cannot write {path}: {error.strerror}. Name another file with --report."
        ) from None


def _print_progress(case: Row, number: int, total: int) -> None:
    print_status(f"[{number}/{total}] {case['role']} {case['name']}, {_shape(case)}")


def _shape(row: Row) -> str:
    form = (
        "{dtype}, hidden {hidden_size}, heads {num_heads}/{num_kv_heads} x {head_size}, "
        "block {block_size}"
    )
    return form.format_map(row["shape"])


def _print_results(report: dict[str, Any]) -> None:
    kernels: dict[tuple[str, str], list[Row]] = defaultdict(list)
    for row in report["kernels"]:
        kernels[row["role"], row["name"]].append(row)
    console = Console(markup=False, highlight=False)
    console.print(_table(kernels))
    console.print(_ABOUT_TIMES, soft_wrap=True)
    for (role, name), rows in kernels.items():
        if problems := _problems(rows):
            console.print("\n".join([f"\n{name} ({role})", *problems]), soft_wrap=True)
    total, failures = len(report["kernels"]), sum(not row["ok"] for row in report["kernels"])
    console.print(f"\n{total} trials on {report['description']}: {failures or 'none'} failed.")


def _problems(rows: Sequence[Row]) -> list[str]:
    """Return lines that list each failure once, above the shapes that show it."""
    shapes: dict[str, list[str]] = defaultdict(list)
    for row in rows:
        if not row["ok"]:
            shapes[row["problem"]].append(f"    {_shape(row)}")
    lines = [line for problem in shapes for line in (f"  {problem}", *shapes[problem])]
    if noted := sum(row["ok"] and row["outcome"] != "agrees" for row in rows):
        lines.append(f"  No failure: unusable at {noted} undocumented shapes. See the report.")
    return lines


def _table(kernels: dict[tuple[str, str], list[Row]]) -> Table:
    headings = "role", "kernel", "agree", "max error", "ms", "result"
    table = Table(*(Column(name, overflow="fold") for name in headings), box=box.SIMPLE_HEAD)
    table.pad_edge = table.show_edge = False
    table.padding = (0, 1, 0, 0)
    roles = list(dict.fromkeys(role for role, _ in kernels))
    for role, name in sorted(kernels, key=lambda kernel: roles.index(kernel[0])):
        table.add_row(role, name, *_summary(kernels[role, name]))
    return table


def _summary(rows: Sequence[Row]) -> tuple[str, str, str, str]:
    agreeing = sum(row["outcome"] == "agrees" for row in rows)
    errors = [row["max_error"] for row in rows if row["max_error"] is not None]
    result = "ok" if agreeing == len(rows) else "noted" if all(r["ok"] for r in rows) else "failed"
    times = [row["seconds"] * 1000 for row in rows if row["seconds"] is not None]
    largest, usual = (
        f"{max(errors):.1e}" if errors else "-",
        f"{median(times):.2f}" if times else "-",
    )
    return f"{agreeing}/{len(rows)}", largest, usual, result
