"""Runs the `gate` command."""

import json
from argparse import Namespace

from ascend_overlay.audit.check import check
from ascend_overlay.audit.release import ReleaseSymbols
from ascend_overlay.audit.torch_npu_wheel import find_torch_npu
from ascend_overlay.cli.findings import print_report
from ascend_overlay.cli.render import plain_console
from ascend_overlay.patching.index import load_index, patches_of
from ascend_overlay.version_gates.generate import generate_record, pinned_versions
from ascend_overlay.version_gates.records import UnreadableRecord, records_folder, save_record
from ascend_overlay.version_gates.releases import open_release


def run(arguments: Namespace) -> int:
    patches = patches_of(load_index(), arguments.package)
    vllm = ReleaseSymbols(open_release(arguments.release, arguments.offline))
    _, torch = pinned_versions(vllm.source)
    console = plain_console(soft_wrap=True, stderr=arguments.json)
    try:
        report = check(vllm, patches, offline=arguments.offline)
    except UnreadableRecord:  # this command is the cure
        console.print("Nothing was compared, as a stored record cannot be read.")
        torch_npu = find_torch_npu(torch, arguments.offline)
    else:
        print_report(console, report, patches)
        torch_npu = report.torch_npu
    record = generate_record(vllm, patches, torch_npu.version)
    path = save_record(record, arguments.output or records_folder(patches[0]))
    if arguments.json:
        print(json.dumps(record.to_json(), indent=2))
    else:
        print(f"Wrote {path}. Look into anything listed above, then run `probe` and the tests.")
    return 0
