"""Runs the `probe` command."""

import json
from argparse import Namespace
from collections.abc import Iterator, Sequence

from rich.text import Text

from ascend_overlay.audit.baseline import choose_baseline
from ascend_overlay.audit.probes import (
    Answer,
    ProbeStatus,
    answer_without_running,
    how_to_retire,
    run_probes,
)
from ascend_overlay.checks.child import end_children_with_us
from ascend_overlay.cli.render import plain_console
from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.index import find, load_index
from ascend_overlay.patching.record import Patch
from ascend_overlay.version_gates.gate import installed_vllm
from ascend_overlay.version_gates.symbols import Symbols


def run(arguments: Namespace) -> int:
    index = load_index()
    named = [find(index, patch_id) for patch_id in dict.fromkeys(arguments.ids)]
    if (source := installed_vllm()) is None:
        raise OverlayError("vLLM is not installed, and probes run on it. Install it.")
    release = choose_baseline(Symbols(source), index).patches_for
    end_children_with_us()

    console = plain_console(soft_wrap=True)
    rows = []
    findings = []
    for answer in _answers(named or index, release, arguments):
        advice = _advice(answer, release, arguments.patched)
        rows.append(answer.to_json() | {"advice": advice})
        if advice:
            findings.append(answer.patch.id)
        if not arguments.json:
            status = answer.status.ljust(12), "red" if advice else "green"
            console.print(Text.assemble(status, (answer.patch.id, "bold"), f": {answer.evidence}"))
            if advice:
                console.print(" " * 12 + advice)
    if arguments.json:
        print(json.dumps({"ok": not findings, "vllm": source.version(), "patches": rows}, indent=2))
    else:
        console.print(
            f"\nOn vLLM {source.version()}, to look into: {', '.join(findings) or 'none'}."
        )
    return 1 if findings else 0


def _answers(patches: Sequence[Patch], release: str, arguments: Namespace) -> Iterator[Answer]:
    runnable = []
    for patch in patches:
        if (idle := answer_without_running(patch, release)) is None:
            runnable.append(patch)
        elif (
            arguments.ids and idle.status is ProbeStatus.SKIPPED
        ):  # it was asked for, and has no answer
            yield Answer(patch, ProbeStatus.ERROR, f"the probe cannot run: {idle.evidence}")
        else:
            yield idle
    yield from run_probes(runnable, arguments.patched, arguments.timeout)


def _advice(answer: Answer, release: str, patched: bool) -> str | None:
    """Return what to do about an answer, or None if it is the one expected."""
    if answer.status is ProbeStatus.ERROR:
        return f"That is no answer. Put right what it names, or the probe in {answer.patch.file}."
    if patched and answer.status is ProbeStatus.NEEDED:
        return f"The patch does not cure what its probe sees. Mend {answer.patch.file}."
    if not patched and answer.status is ProbeStatus.NOT_NEEDED:
        return how_to_retire(answer.patch, release)
    return None
