"""Runs the `doctor` command."""

import json
import textwrap
from argparse import Namespace

from rich.console import Console
from rich.text import Text

from ascend_overlay.checks.child import end_children_with_us
from ascend_overlay.checks.doctor import examine
from ascend_overlay.checks.host import Host
from ascend_overlay.checks.result import Check, Status

_STYLES = {Status.OK: "green", Status.NOTE: "yellow", Status.SKIPPED: "dim", Status.FAILED: "red"}
_STATUS_WIDTH, _NAME_WIDTH = 9, 17


def run(arguments: Namespace) -> int:
    end_children_with_us()
    console = Console(markup=False, highlight=False, soft_wrap=True)
    checks = []
    for check in examine(Host(), arguments.timeout):
        checks.append(check)
        if not arguments.json:
            _print_check(console, check)
    failures = [check.name for check in checks if not check.ok]
    if arguments.json:
        print(json.dumps({"ok": not failures, "checks": [c.to_json() for c in checks]}, indent=2))
    elif failures:
        console.print(f"\nFailed: {', '.join(failures)}. Apply the fixes, and run this again.")
    else:
        console.print("\nThis host can serve. `ascend-overlay selftest` tries its kernels.")
    return 1 if failures else 0


def _print_check(console: Console, check: Check) -> None:
    indent = " " * (_STATUS_WIDTH + _NAME_WIDTH)
    width = max(console.width - len(indent), 30)
    lines = textwrap.wrap(check.detail, width, break_long_words=False, break_on_hyphens=False)
    status = Text(check.status.ljust(_STATUS_WIDTH), _STYLES[check.status])
    console.print(Text.assemble(status, check.name.ljust(_NAME_WIDTH), f"\n{indent}".join(lines)))
    if check.fix:  # on one line, so that its commands can be copied
        console.print(Text.assemble(" " * _STATUS_WIDTH, ("Fix: ", "bold"), check.fix))
