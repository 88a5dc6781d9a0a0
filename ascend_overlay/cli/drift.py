"""Runs the `drift` command."""

import json
from argparse import Namespace

from ascend_overlay.audit.drift import DriftKind, trace
from ascend_overlay.audit.naming import unknown_symbol
from ascend_overlay.audit.release import ReleaseSymbols
from ascend_overlay.cli.findings import print_drift
from ascend_overlay.cli.render import plain_console
from ascend_overlay.version_gates.fingerprint import fingerprint
from ascend_overlay.version_gates.releases import open_release


def run(arguments: Namespace) -> int:
    old, new = (
        ReleaseSymbols(open_release(n, arguments.offline)) for n in (arguments.old, arguments.new)
    )
    symbol = arguments.symbol
    before = fingerprint(old, symbol) if ":" in symbol else None
    if before is None:
        raise unknown_symbol(symbol, old, new)
    drift = trace(symbol, before, old, new)
    if arguments.json:
        print(json.dumps({"from": old.label, "to": new.label} | drift.to_json(), indent=2))
    else:
        print_drift(plain_console(soft_wrap=True), drift, [f"from {old.label} to {new.label}"])
    return 0 if drift.kind is DriftKind.UNCHANGED else 1
