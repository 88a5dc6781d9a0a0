"""Formats patch descriptions as terminal tables and Markdown."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from ascend_overlay.patching.record import OWN_PACKAGE

Row = Mapping[str, Any]

_SYMBOL_LISTS = ("targets", "relies_on")
_LABELS = {
    "kind": "Kind",
    "targets": "Targets",
    "relies_on": "Relies on",
    "versions": "vLLM",
    "status": "Status",
    "indispensable": "Indispensable",
    "reason": "Reason",
    "remove_when": "Remove when",
    "upstream": "Upstream",
}


def print_table(rows: Sequence[Row], vllm: str | None, note: str | None) -> None:
    keys = ("id", "family", "kind", "versions", "status")
    table = Table(*(Column(key, overflow="fold") for key in keys), box=box.SIMPLE_HEAD)
    table.pad_edge = table.show_edge = False
    table.padding = (0, 1, 0, 0)
    for row in rows:
        table.add_row(*(row[key].replace(",", ",\n") for key in keys))  # a range takes two lines
    console = plain_console()
    console.print(table)
    if vllm:
        applying = sum(row["status"] == "applies" for row in rows)
        console.print(f"\n{applying} of {len(rows)} patches apply to vLLM {vllm}.")
    for package, members in groupby(rows, key=lambda row: row["package"]):
        if package != OWN_PACKAGE:
            console.print(f"From {package}: {', '.join(row['id'] for row in members)}.")
    if note:
        console.print(note)
    console.print("`ascend-overlay show ID` gives a patch's reason and when it can go.")


def print_patch(row: Row) -> None:
    table = Table.grid(Column(style="bold"), Column(overflow="fold"), padding=(0, 2))
    table.add_row("Patch", row["id"])
    table.add_row("Family", row["family"])
    table.add_row("Package", row["package"])
    for key, label in _LABELS.items():
        if text := "\n".join(row[key]) if key in _SYMBOL_LISTS else _text(row[key]):
            table.add_row(label, text)
    plain_console().print(table)


def markdown(rows: Sequence[Row], releases: Sequence[str]) -> str:
    lines = [
        "# Patches",
        "",
        f"Every change that the overlay makes to vLLM ({', '.join(releases)}).",
        "Written by `ascend-overlay list-patches --markdown`; `make generate` renews it.",
    ]
    for family, members in groupby(rows, key=lambda row: row["family"]):
        lines += ["", f"## {family}"]
        for row in members:
            lines += ["", f"### {row['id']}", ""]
            cells = {**row, "versions": f"`{row['versions']}`"}
            for key in _SYMBOL_LISTS:
                cells[key] = ", ".join(f"`{symbol}`" for symbol in row[key])
            for key, label in _LABELS.items():
                if text := _text(cells.get(key, "")):
                    lines.append(f"- **{label}:** {text}")
    return "\n".join(lines)


def _text(value: str | bool) -> str:
    return value if isinstance(value, str) else "yes" if value else "no"


def plain_console(soft_wrap: bool = False, stderr: bool = False) -> Console:
    # Targets hold [brackets], which are not markup.
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=soft_wrap, stderr=stderr)
