"""Runs the `check` command."""

import json
from argparse import Namespace

from ascend_overlay.audit.check import check
from ascend_overlay.audit.release import ReleaseSymbols
from ascend_overlay.cli.findings import print_report
from ascend_overlay.cli.render import plain_console
from ascend_overlay.patching.index import load_index
from ascend_overlay.version_gates.releases import open_release


def run(arguments: Namespace) -> int:
    vllm = ReleaseSymbols(open_release(arguments.vllm, arguments.offline))
    index = load_index()
    report = check(vllm, index, arguments.against, arguments.offline)
    if arguments.json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        print_report(plain_console(soft_wrap=True), report, index)
    return 0 if report.ok else 1
