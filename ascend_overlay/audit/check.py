"""Judges from a release's source whether the patches, and the code behind them, survive it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ascend_overlay.audit.baseline import choose_baseline, source_of
from ascend_overlay.audit.callers import is_used
from ascend_overlay.audit.drift import Drift, DriftKind, classify, trace
from ascend_overlay.audit.naming import nearest_symbols
from ascend_overlay.audit.release import ReleaseSymbols
from ascend_overlay.audit.torch_npu_wheel import TorchNpu, find_torch_npu
from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.index import check_one_owner
from ascend_overlay.patching.record import Patch
from ascend_overlay.version_gates.fingerprint import fingerprint
from ascend_overlay.version_gates.footprint import How, Use, footprint
from ascend_overlay.version_gates.records import combined_record


@dataclass(frozen=True)
class Finding:
    drift: Drift
    uses: list[Use]

    def affects(self, use: Use) -> bool:
        drift = self.drift
        if use.how is How.MISSES:  # one that is recorded has had its look
            return drift.kind is DriftKind.BYPASSED
        if use.how.depends_on_body or drift.kind in (DriftKind.UNRECORDED, DriftKind.BYPASSED):
            return True
        return not drift.reachable or drift.signature_before != drift.signature_now

    @property
    def ok(self) -> bool:
        return not any(map(self.affects, self.uses))

    def to_json(self) -> dict[str, Any]:
        uses = [{"module": use.user, "how": use.how} for use in self.uses]
        return self.drift.to_json() | {"ok": self.ok, "uses": uses}


@dataclass(frozen=True)
class Report:
    vllm: str
    against: str
    verdicts: dict[str, str]  # by patch id
    findings: list[Finding]
    symbol_count: int
    torch_npu: TorchNpu
    notes: list[str]

    @property
    def ok(self) -> bool:
        return self.torch_npu.ok and all(finding.ok for finding in self.findings)

    def to_json(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "vllm": self.vllm,
            "against": self.against,
            "patches": [{"id": id_, "verdict": verdict} for id_, verdict in self.verdicts.items()],
            "findings": [finding.to_json() for finding in self.findings],
            "torch_npu": self.torch_npu._asdict(),
            "notes": self.notes,
        }


def check(
    vllm: ReleaseSymbols, index: Sequence[Patch], against: str | None = None, offline: bool = False
) -> Report:
    baseline = choose_baseline(vllm, index, against)
    chosen = [patch for patch in index if patch.covers(baseline.patches_for)]
    check_one_owner(chosen)
    uses: dict[str, list[Use]] = defaultdict(list)
    for use in footprint(index, baseline.patches_for, vllm):
        uses[use.symbol].append(use)

    comparison = _Comparison(vllm, index, baseline.release, offline)
    drifts = {symbol: comparison.drift(symbol, uses[symbol]) for symbol in uses}
    # Last, when most callers have been parsed already.
    for symbol in _targets_that_vllm_calls(chosen):
        drifts[symbol] = comparison.unless_uncalled(symbol, drifts[symbol])
    findings = [
        Finding(drift, uses[symbol])
        for symbol, drift in drifts.items()
        if drift and drift.kind is not DriftKind.UNCHANGED
    ]
    findings.sort(key=lambda finding: list(DriftKind).index(finding.drift.kind))
    return Report(
        vllm.label,
        baseline.release,
        {p.id: _verdict(p, findings) if p in chosen else "not-needed" for p in index},
        findings,
        symbol_count=sum(drift is not None for drift in drifts.values()),
        torch_npu=find_torch_npu(vllm.source.torch_version(), offline),
        notes=comparison.notes,
    )


def _targets_that_vllm_calls(patches: Iterable[Patch]) -> list[str]:
    changing = (p for p in patches if p.kind.overwrites_target)
    return [s for patch in changing if not patch.called_from_outside for s in patch.vllm_symbols()]


def _verdict(patch: Patch, findings: Iterable[Finding]) -> str:
    """Return the gravest finding among a patch's symbols and its own file's imports."""
    for finding in findings:
        for use in finding.uses:
            # One file may declare several patches.
            is_declared = use.how in (How.PATCHES, How.RELIES_ON)
            is_ours = not is_declared or use.symbol in patch.watched_symbols()
            if use.user == patch.module and is_ours and finding.affects(use):
                return finding.drift.kind
    return DriftKind.UNCHANGED if patch.watched_symbols() else "outside-vllm"


class _Comparison:
    def __init__(
        self, vllm: ReleaseSymbols, index: Sequence[Patch], release: str, offline: bool
    ) -> None:
        self._vllm = vllm
        self._release = release
        self._offline = offline
        self._record = combined_record(release, index)
        self.notes: list[str] = []

    def drift(self, symbol: str, uses: Sequence[Use]) -> Drift | None:
        """Compare a symbol with its record. Return None if optional and in neither release."""
        before, now = self._record.get(symbol), fingerprint(self._vllm, symbol)
        if before is None:
            if now:
                is_bypass = any(use.how is How.MISSES for use in uses)
                kind = DriftKind.BYPASSED if is_bypass else DriftKind.UNRECORDED
                return Drift(symbol, kind, now.home, reachable=True)
            if not any(use.required for use in uses):
                return None
            # No record has it either, so it may be mistyped.
            return Drift(symbol, DriftKind.REMOVED, successors=nearest_symbols(symbol, self._vllm))
        if now and classify(before, now) is DriftKind.UNCHANGED:
            return Drift(symbol, DriftKind.UNCHANGED, now.home, reachable=True)
        # An installed copy of the baseline may have been edited too.
        is_true = self._old and fingerprint(self._old, symbol) == before
        return trace(symbol, before, self._old if is_true else None, self._vllm)

    def unless_uncalled(self, symbol: str, drift: Drift | None) -> Drift | None:
        found = self._vllm.find(symbol)
        if drift and found and drift.kind is not DriftKind.MOVED and not is_used(self._vllm, found):
            return replace(drift, kind=DriftKind.UNCALLED)
        return drift

    @cached_property
    def _old(self) -> ReleaseSymbols | None:
        """Open the baseline's source, which diffs need because a record holds no code."""
        try:
            return ReleaseSymbols(source_of(self._release, self._vllm.source, self._offline))
        except OverlayError as error:
            self.notes.append(
                f"Without the source of {self._release} there are no diffs or successors, and "
                f"what both moved and changed shows as removed. {error}"
            )
            return None
