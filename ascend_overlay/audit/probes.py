"""Runs the patches' probes in a child process, and judges their answers."""

from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from ascend_overlay.checks.child import ChildFailed, start
from ascend_overlay.patching.record import OWN_PACKAGE, Patch
from ascend_overlay.version_gates.records import supported_releases


class ProbeStatus(StrEnum):
    NEEDED = "needed"
    NOT_NEEDED = "not-needed"
    ERROR = "error"
    SKIPPED = "skipped"


class Answer(NamedTuple):
    patch: Patch
    status: ProbeStatus
    evidence: str

    def to_json(self) -> dict[str, Any]:
        needed = {ProbeStatus.NEEDED: True, ProbeStatus.NOT_NEEDED: False}.get(self.status)
        answer = {"status": self.status, "needed": needed, "evidence": self.evidence}
        return {"id": self.patch.id, **answer, "file": str(self.patch.file)}


def answer_without_running(patch: Patch, release: str) -> Answer | None:
    """Return the answer for a patch that does not apply here, or None if its probe can run."""
    if not patch.covers(release):
        if any(map(patch.covers, supported_releases())):
            return Answer(patch, ProbeStatus.SKIPPED, f"it is for vLLM {patch.versions}")
        return Answer(patch, ProbeStatus.NOT_NEEDED, f"no supported release is {patch.versions}")
    if not patch.fits_installation():
        return Answer(patch, ProbeStatus.SKIPPED, "what it mends is not installed")
    return None


def run_probes(patches: Sequence[Patch], patched: bool, timeout: float) -> Iterator[Answer]:
    """Yield each probe's answer, in order.

    They share one import of vLLM until one fails, as that one may have left anything behind.
    """
    waiting = list(patches)
    while waiting:
        with start("run_probes", [patch.id for patch in waiting], overlay_on=patched) as child:
            try:
                while waiting:
                    needed, evidence = child.receive(timeout)
                    status = ProbeStatus.NEEDED if needed else ProbeStatus.NOT_NEEDED
                    yield Answer(waiting.pop(0), status, evidence)
            except ChildFailed as failure:
                yield Answer(
                    waiting.pop(0), ProbeStatus.ERROR, f"the probe {failure.how}: {failure}"
                )


def how_to_retire(patch: Patch, release: str) -> str:
    entry = "INDEX in patches/__init__.py" if patch.package == OWN_PACKAGE else "the entry points"
    delete = f"delete {patch.file} and its line in {entry}."
    others = [name for name in supported_releases() if name != release and patch.covers(name)]
    if not others:
        return f"No supported release needs it: {delete}"
    return (
        f"Take {release} out of its versions. If `probe` says the same on {', '.join(others)}, "
        + delete
    )
