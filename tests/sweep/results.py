"""Keeps the sweep's results, and writes the table and the list of architectures from them."""

import json
import re
from collections import defaultdict
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from ascend_overlay.runner.admission.compared import COMPARED_FILE, REFUSED_FILE

RESULTS_FILE = Path(__file__).with_name("results.json")
DOCS_FILE = Path(__file__).parents[2] / "docs" / "models.md"
_BEGIN, _END = "<!-- make sweep writes from here -->\n", "<!-- to here -->\n"


class Verdict(StrEnum):
    RIGHT = "Right"
    RIGHT_ON_TEXT = "Right on text; its other inputs were not compared"
    VLLM_DIFFERS = "vLLM itself differs"
    WRONG = "Differs"
    CRASHES = "Crashes in the overlay"
    REFUSED = "Refused"
    FAILS_IN_VLLM = "Not compared: vLLM does not start or run the fixture"
    NO_FIXTURE = "Not compared: no fixture could be built"


FAULTS = Verdict.WRONG, Verdict.CRASHES


class Result(NamedTuple):
    verdict: Verdict
    detail: str = ""


def load():
    rows = json.loads(RESULTS_FILE.read_text()) if RESULTS_FILE.exists() else {}
    return {name: Result(Verdict[verdict], detail) for name, (verdict, detail) in rows.items()}


def save(results):
    rows = {name: (x.verdict.name, x.detail) for name, x in results.items()}
    RESULTS_FILE.write_text(_one_line_each(rows))


def generated_files(results):
    """Return the text that each generated file should have."""
    before, rest = DOCS_FILE.read_text().split(_BEGIN)
    docs = before + _BEGIN + _table(results) + _END + rest.split(_END)[1]
    compared = {
        name: result.detail
        for name, result in results.items()
        if "+" not in name
        and result.verdict in (Verdict.RIGHT, Verdict.VLLM_DIFFERS, Verdict.WRONG)
    }
    refused = {
        name: _reason(result)
        for name, result in results.items()
        if "+" not in name and result.verdict is Verdict.REFUSED
    }
    return {
        DOCS_FILE: docs,
        COMPARED_FILE: _one_line_each(compared),
        REFUSED_FILE: _one_line_each(refused),
    }


def _one_line_each(rows):
    lines = (f"{json.dumps(name)}: {json.dumps(rows[name])}" for name in sorted(rows))
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _table(results):
    lines = ["| Result | Count | Architectures |", "|---|---|---|"]
    for verdict in Verdict:
        names_by_reason = defaultdict(list)
        for name in sorted(results, key=str.lower):
            if results[name].verdict is verdict:
                names_by_reason[_reason(results[name])].append(f"`{name}`")
        for reason, names in sorted(names_by_reason.items()):
            title = f"{verdict}: {reason}" if reason else verdict
            lines.append(f"| {title} | {len(names)} | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


def _reason(result):
    """Return a refusal without the layers' names and the advice, so that equal ones share a row."""
    if result.verdict in (Verdict.FAILS_IN_VLLM, Verdict.NO_FIXTURE):
        return ""
    reason = re.split(r"\. [A-Z]", result.detail.removeprefix("It is not supported yet: "))[0]
    return re.sub(r" \([\w.]+\.\w+( and \d+ more)?\)", "", reason).rstrip(".").replace("|", "/")
