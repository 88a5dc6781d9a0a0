"""Prints what `drift`, `check` and `gate` found."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.text import Text

from ascend_overlay.audit.check import Finding, Report
from ascend_overlay.audit.drift import Drift, DriftKind
from ascend_overlay.patching.record import Patch

_INDENT = " " * 4
_DIFF_LINES = 30  # a finding; `drift` and JSON give them all
_LONGEST_SIGNATURE = 200
_DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}
_QUIET = (DriftKind.UNCHANGED, "not-needed", "outside-vllm")


def print_report(console: Console, report: Report, index: Sequence[Patch]) -> None:
    failing = [finding for finding in report.findings if not finding.ok]
    removed = {item.drift.symbol for item in failing if item.drift.kind is DriftKind.REMOVED}
    for finding in failing:
        if finding.drift.symbol.rpartition(".")[0] in removed:
            continue  # it went with its class
        print_drift(console, finding.drift, _users(finding, index), _DIFF_LINES)
        console.print()
    for line in _summary(report, len(failing)):
        console.print(line)


def print_drift(
    console: Console, drift: Drift, context: Iterable[str], most_lines: int | None = None
) -> None:
    style = "bold green" if drift.kind is DriftKind.UNCHANGED else "bold red"
    console.print(Text.assemble((drift.kind, style), "  ", (drift.symbol, "bold")))
    for line in *context, *_details(drift):
        console.print(_INDENT + line)
    lines = drift.diff[2:]  # less the two names
    for line in lines[:most_lines]:
        console.print(_INDENT + line, style=_DIFF_STYLES.get(line[0]))
    if left := len(lines) - len(lines[:most_lines]):
        console.print(f"{_INDENT}... and {left} more lines, which `drift` and --json show")


def _users(finding: Finding, index: Sequence[Patch]) -> Iterator[str]:
    for use in filter(finding.affects, finding.uses):
        in_module = (patch for patch in index if patch.module == use.user)
        owners = [patch.label for patch in in_module if use.symbol in patch.watched_symbols()]
        yield f"{' and '.join(owners) or use.user} {use.how} it"


def _details(drift: Drift) -> Iterator[str]:
    if drift.kind is DriftKind.MOVED:
        yield f"now: {drift.now}" + (" (the old name still leads there)" if drift.reachable else "")
    elif drift.now and drift.now != drift.symbol:
        yield f"defined as {drift.now}"
    before, now = drift.signature_before, drift.signature_now
    if before and now and before != now:
        yield from _signature_change(before, now)
    if drift.successors:
        yield f"likely successor: {', or '.join(drift.successors)}"
    if drift.kind is DriftKind.UNCALLED:
        yield "nothing in vLLM uses it, so patching it does nothing"
    if drift.kind is DriftKind.BYPASSED:
        yield "it overrides a patched method and never calls it, so its class goes unpatched"


def _signature_change(before: str, now: str) -> Iterator[str]:
    """Yield both signatures, or only their differences where they are too long to compare."""
    if max(len(before), len(now)) <= _LONGEST_SIGNATURE:
        yield from (f"was: {before}", f"is:  {now}")
        return
    old, new = (text.partition("(")[2][:-1].split(", ") for text in (before, now))
    if dropped := [item for item in old if item not in new]:
        yield f"parameters dropped: {', '.join(dropped)}"
    if added := [item for item in new if item not in old]:
        yield f"parameters added: {', '.join(added)}"
    if [item for item in old if item in new] != [item for item in new if item in old]:
        yield "parameters are in another order"


def _summary(report: Report, failing: int) -> Iterator[str]:
    yield (
        f"vLLM {report.vllm}, against the record of {report.against}: "
        f"{failing} of {report.symbol_count} symbols need a look."
    )
    if harmless := len(report.findings) - failing:
        yield f"{harmless} more changed, but are imported and called as before. --json lists them."
    verdicts = report.verdicts.items()
    affected = [f"{name} ({verdict})" for name, verdict in verdicts if verdict not in _QUIET]
    yield f"Patches affected: {', '.join(affected) or 'none'}."
    if any(finding.drift.kind is DriftKind.UNRECORDED for finding in report.findings):
        yield "`gate RELEASE` records what is unrecorded; for another package, with --package."
    yield f"torch-npu: {report.torch_npu.detail}"
    yield from report.notes
