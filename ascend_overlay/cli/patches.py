"""Runs the `list-patches` and `show` commands."""

import json
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ascend_overlay.cli import render
from ascend_overlay.errors import OverlayError, print_error
from ascend_overlay.patching.index import check_skips, find, load_index, select
from ascend_overlay.patching.record import Patch
from ascend_overlay.settings import read_settings
from ascend_overlay.version_gates.gate import admit, installed_vllm
from ascend_overlay.version_gates.records import release_of, supported_releases


@dataclass(frozen=True)
class _StatusContext:
    """The vLLM and the skip list that decide each patch's status."""

    skip: frozenset[str]
    version: str | None = None
    release: str | None = None
    note: str | None = None
    refusal: OverlayError | None = None

    def status(self, patch: Patch) -> str:
        if self.release is None:
            return "unsupported-vllm" if self.refusal else "no-vllm"
        if not patch.covers(self.release) or not patch.fits_installation():
            return "not-needed"
        return "skipped" if patch.id in self.skip else "applies"


def list_patches(arguments: Namespace) -> int:
    index = load_index()
    if arguments.markdown and not arguments.vllm:
        print(render.markdown([_describe(patch) for patch in index], supported_releases()))
        return 0
    here = _status_context(index, arguments.vllm)
    if here.release:
        select(index, here.release, here.skip)  # refuses two owners, as a server would
    rows = [_describe(patch) | {"status": here.status(patch)} for patch in index]
    if arguments.json:
        listing = {"vllm": here.version, "release": here.release, "patches": rows}
        print(json.dumps(listing, indent=2))
    elif arguments.markdown:
        print(render.markdown(rows, supported_releases()))
    else:
        render.print_table(rows, here.version, here.note)
    if here.refusal:
        print_error(here.refusal)
    return 1 if here.refusal else 0


def show(arguments: Namespace) -> int:
    index = load_index()
    patch = find(index, arguments.id)
    row = _describe(patch) | {"status": _status_context(index, None).status(patch)}
    if arguments.json:
        print(json.dumps(row, indent=2))
    else:
        render.print_patch(row)
    return 0


def _status_context(index: Sequence[Patch], asked: str | None) -> _StatusContext:
    settings = read_settings()
    check_skips(index, settings.skip)
    supported = supported_releases()
    if asked:
        if release_of(asked) in supported:
            return _StatusContext(settings.skip, asked, release_of(asked))
        problem = f"vLLM {asked} is not supported. Give --vllm one of {', '.join(supported)}."
        return _StatusContext(settings.skip, asked, refusal=OverlayError(problem))
    source = installed_vllm()
    if source is None:
        note = f"vLLM is not installed. To serve, run `pip install vllm=={supported[-1]}`."
        return _StatusContext(settings.skip, note=note)
    try:
        admission = admit(source, index, settings.assume_vllm)
    except OverlayError as refusal:
        return _StatusContext(settings.skip, source.version(), refusal=refusal)
    return _StatusContext(settings.skip, admission.version, admission.release, admission.warning)


def _describe(patch: Patch) -> dict[str, Any]:
    return {
        "id": patch.id,
        "family": str(patch.family),
        "package": patch.package,
        "kind": str(patch.kind),
        "targets": list(patch.targets),
        "relies_on": list(patch.relies_on),
        "versions": patch.versions,
        "indispensable": patch.indispensable,
        "reason": patch.reason,
        "remove_when": patch.remove_when,
        "upstream": str(patch.upstream),
    }
