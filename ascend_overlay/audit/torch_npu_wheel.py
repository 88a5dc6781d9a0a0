"""Finds whether a torch-npu exists for a release's torch."""

from contextlib import suppress
from typing import NamedTuple

from ascend_overlay.errors import OverlayError
from ascend_overlay.version_gates.installer import find_installer
from ascend_overlay.version_gates.records import UnreadableRecord, load_record, supported_releases


class TorchNpu(NamedTuple):
    ok: bool
    version: str | None
    detail: str


def find_torch_npu(torch: str | None, offline: bool) -> TorchNpu:
    if torch is None:
        return TorchNpu(True, None, "Not checked: this source does not say which torch it needs.")
    for release in supported_releases():
        with suppress(UnreadableRecord):  # `gate` is about to replace it
            if (record := load_record(release)).torch == torch and record.torch_npu:
                return _found(record.torch_npu, torch)
    if offline:
        return TorchNpu(True, None, f"Not checked for torch {torch}, because of --offline.")
    try:
        installer = find_installer()
        # Huawei numbers each torch-npu after the torch that it is built for.
        if version := installer.newest("torch-npu", f"=={torch}.*"):
            return _found(version, torch)
        newest = installer.newest("torch-npu")
    except OverlayError as error:
        return TorchNpu(False, None, f"Not known for torch {torch}. {error}")
    return TorchNpu(False, None, f"There is none for torch {torch}. The newest is {newest}.")


def _found(version: str, torch: str) -> TorchNpu:
    return TorchNpu(True, version, f"{version} is built for torch {torch}.")
