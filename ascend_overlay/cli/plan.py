"""Runs the `plan` command."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from ascend_overlay.blockers import Blocker, Blockers, Ignored, in_order
from ascend_overlay.checks import child
from ascend_overlay.environment import MODELSCOPE, PLUGIN_NAME, check_environment, check_modelscope
from ascend_overlay.errors import OverlayError
from ascend_overlay.plan.command_line import CommandLine
from ascend_overlay.plan.sizing.result import USUAL_GIB, Sizes
from ascend_overlay.settings import DEVICE, ON, SWITCH

Report = dict[str, Any]

_DEVICES = {"310p": "sim-310p", "a2": "sim-a2", "a3": "sim-a2"}
_TASK = "ascend_overlay.plan.task:in_child"
_TIMEOUT_SECONDS = 3600
# vLLM would find this host's address through a socket to the outside, and report its use.
# ModelScope's client would ask a cloud for its region.
_UNCONNECTED = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "MODELSCOPE_DOWNLOAD_INTRA_CLOUD": "false",
}


def run(arguments: argparse.Namespace) -> int:
    parser: argparse.ArgumentParser = arguments.parser
    if arguments.architecture and not arguments.flags_only:
        parser.error("--architecture goes with --flags-only; otherwise the model's config tells")
    if arguments.memory and arguments.flags_only:
        parser.error("--memory has no effect with --flags-only")
    try:
        line = CommandLine.read(arguments.words)
    except ValueError as error:
        parser.error(str(error))
    child.end_children_with_us()
    report = _plan(line, arguments)
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    return 0 if report["ok"] else 1


def _plan(line: CommandLine, arguments: argparse.Namespace) -> Report:
    os.environ.update(line.variables)
    blockers, notes = _prepare_environment(arguments.flags_only)
    if line.variables.get(SWITCH, ON[0]).strip().lower() not in ON:
        why = f"{SWITCH}={line.variables[SWITCH]} does not switch the overlay on."
        blockers.append(Blocker(SWITCH, why, "Set it to 1.", {SWITCH: "1"}))
    os.environ.update(_UNCONNECTED | {DEVICE: _DEVICES[arguments.chip]})
    # The child has the variables already, as they were just adapted.
    found = _ask_child(replace(line, variables={}), arguments)
    corrected = CommandLine.read(found.pop("words"))
    mended = {name: value or "" for each in blockers for name, value in each.edits.items()}
    corrected = replace(corrected, variables={**line.variables, **mended, **corrected.variables})
    blockers += (Blocker(**each) for each in found["blockers"])
    return found | {
        "ok": not blockers,
        "chip": arguments.chip,
        "flags_only": arguments.flags_only,
        "blockers": [asdict(each) for each in in_order(blockers)],
        "notes": notes + found["notes"],
        "command": str(corrected),
    }


def _prepare_environment(flags_only: bool) -> tuple[Blockers, list[str]]:
    """Return the blockers and notes for variables that stop vLLM's import, and mend those."""
    found, notes = Blockers(), []
    for name, value in {"VLLM_TARGET_DEVICE": "", "VLLM_PLUGINS": PLUGIN_NAME}.items():
        try:
            check_environment()
        except OverlayError as error:
            if name in str(error):
                found.append(Blocker(name, error.problem, error.fix, {name: value}))
                os.environ[name] = value
    try:
        check_modelscope()
    except OverlayError as error:
        os.environ[MODELSCOPE] = "false"
        if flags_only:  # which may be run far from the serving host
            notes.append(f"The serving host needs what is missing here: {error}")
        else:
            found.append(Blocker(MODELSCOPE, error.problem, error.fix, {MODELSCOPE: "false"}))
    if flags_only:  # no model is read, and the client is slow to import
        os.environ[MODELSCOPE] = "false"
    return found, notes


def _ask_child(line: CommandLine, arguments: argparse.Namespace) -> Report:
    memory = None if arguments.flags_only else arguments.memory or USUAL_GIB[arguments.chip]
    if sys.stderr.isatty():
        then = " Then the model starts on the simulator." if memory else ""
        print(f"Importing vLLM, and checking the command line.{then}", file=sys.stderr)
    task = _TASK, line.words(), arguments.chip, memory, arguments.architecture
    try:
        with child.start(*task, overlay_on=True) as running:
            found: Report = running.receive(_TIMEOUT_SECONDS)
    except child.ChildFailed as failure:
        raise OverlayError(f"The command line could not be checked: {failure}") from None
    return found


def _lines(report: Report) -> Iterator[str]:
    blockers = report["blockers"]
    yield _verdict(report)
    for title, is_mended in ("Blockers for you to decide", False), ("Blockers with an edit", True):
        if group := [each for each in blockers if bool(each["edits"]) == is_mended]:
            yield f"\n{title}:"
            yield from (f"  - {each['why']}\n    {each['fix']}".rstrip() for each in group)
    if report["ignored"]:
        yield "\nIgnored:"
    for each in report["ignored"]:
        status = f"[{each['status']}] " if each["status"] else ""
        advice = "" if each["fix"] == Ignored.fix else f" {each['fix']}"
        yield f"  - {status}{each['why']}{advice}"
    if not report["flags_only"] and (sizes := Sizes.from_json(report).lines()):
        yield "\nOn the simulator:"
        yield from (f"  {each}" for each in sizes)
    if report["notes"]:
        yield "\nNotes:"
        yield from (f"  - {note}" for note in report["notes"])
    if not blockers or any(each["edits"] for each in blockers):
        command = report["command"]
        yield "\nWith those edits:" if blockers else "\nStart it with:"
        yield f"  {command}" if f"{SWITCH}=" in command else f"  {SWITCH}=1 {command}"


def _verdict(report: Report) -> str:
    chip, count = report["chip"].upper(), len(report["blockers"])
    if count:
        return f"This would not start on the {chip}: {count} blocker{'s' * (count > 1)}."
    if report["flags_only"]:
        return f"No flag blocks a start on the {chip}. The model was not read."
    return f"This starts on a simulated {chip}."
