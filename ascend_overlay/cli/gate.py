"""The `gate` command."""

import json
from argparse import Namespace

from ascend_overlay.patching.index import load_index
from ascend_overlay.version_gates.generate import generate_record
from ascend_overlay.version_gates.records import save_record
from ascend_overlay.version_gates.releases import open_release


def run(arguments: Namespace) -> int:
    with open_release(arguments.release) as source:
        record = generate_record(source, load_index())
    path = save_record(record, arguments.output)
    if arguments.json:
        print(json.dumps(record.to_json(), indent=2))
    else:
        print(f"Wrote {path}: torch {record.torch}, {len(record.symbols)} symbols.")
    return 0
