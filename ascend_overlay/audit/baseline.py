"""Chooses the supported release that another is compared with."""

from collections.abc import Sequence
from typing import NamedTuple

from packaging.version import Version

from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.record import Patch
from ascend_overlay.version_gates.gate import changes_by_release, installed_vllm
from ascend_overlay.version_gates.records import release_of, supported_releases
from ascend_overlay.version_gates.releases import published
from ascend_overlay.version_gates.source import SourceTree
from ascend_overlay.version_gates.symbols import Symbols


class Baseline(NamedTuple):
    release: str
    patches_for: str  # the release whose patches are judged


def choose_baseline(vllm: Symbols, index: Sequence[Patch], asked: str | None = None) -> Baseline:
    supported = supported_releases()
    asked = asked and (release_of(asked) or asked)
    if asked and asked not in supported:
        raise OverlayError(f"vLLM {asked} has no record. Use one of {', '.join(supported)}.")
    release = release_of(vllm.source.version() or "")
    if release is None:  # a source build: only its code can tell
        changes = changes_by_release(vllm, index)
        closest = asked or min(changes, key=lambda name: len(changes[name]))
        return Baseline(closest, closest)
    if earlier := [name for name in supported if Version(name) <= Version(release)]:
        return Baseline(asked or earlier[-1], release)
    # No patch's range reaches back so far.
    return Baseline(asked or supported[0], asked or supported[0])


def source_of(release: str, inspected: SourceTree, offline: bool) -> SourceTree:
    """Return a release's source, but never the files inspected, which may have been edited."""
    installed = installed_vllm()
    if installed and installed.version() == release and not installed.path.samefile(inspected.path):
        return installed
    return published(release, offline)
