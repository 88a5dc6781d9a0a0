"""Makes a release's record from its source."""

from collections.abc import Sequence

from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.record import Patch
from ascend_overlay.version_gates.fingerprint import fingerprint
from ascend_overlay.version_gates.footprint import footprint
from ascend_overlay.version_gates.records import Record, release_of
from ascend_overlay.version_gates.source import SourceTree
from ascend_overlay.version_gates.symbols import Symbols


def generate_record(vllm: Symbols, patches: Sequence[Patch], torch_npu: str | None) -> Record:
    """Return a release's record for the package that holds `patches`."""
    release, torch = pinned_versions(vllm.source)
    uses = footprint(patches, release, vllm)
    found = {symbol: fingerprint(vllm, symbol) for symbol in {use.symbol for use in uses}}
    if missing := sorted({use.symbol for use in uses if use.required and not found[use.symbol]}):
        raise OverlayError(
            f"vLLM {release} lacks code that {patches[0].package} rests on: {', '.join(missing)}. "
            "Port or retire what uses it, then run this again. No record was written."
        )
    whole = {use.symbol for use in uses if use.how.depends_on_body}
    symbols = {symbol: entry for symbol, entry in found.items() if entry and symbol in whole}
    imports = {symbol: entry for symbol, entry in found.items() if entry and symbol not in whole}
    return Record(release, torch, torch_npu, symbols, imports)


def pinned_versions(source: SourceTree) -> tuple[str, str]:
    """Return the release's version, and that of the torch which it pins."""
    version, torch = source.version(), source.torch_version()
    release = version and release_of(version)
    if not release or not torch:
        raise OverlayError(
            f"{source.path} is not a release that pins torch (vLLM version: {version}, torch: "
            f"{torch}). Name a released version or its wheel."
        )
    return release, torch
