"""Makes a release's record from its source."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

from ascend_overlay.errors import OverlayError
from ascend_overlay.patching.record import Patch
from ascend_overlay.version_gates.fingerprint import fingerprint
from ascend_overlay.version_gates.records import Record, release_of
from ascend_overlay.version_gates.source import Folder, Source
from ascend_overlay.version_gates.symbols import Symbols, base_names, bound_names

_OUR_PACKAGE = Path(__file__).parent.parent


def generate_record(source: Source, index: Sequence[Patch]) -> Record:
    release, torch = _versions(source)
    symbols = Symbols(source)
    required = [
        symbol for patch in index if patch.covers(release) for symbol in patch.vllm_symbols()
    ]
    members: list[str] = []
    for base, names in _our_subclasses():
        required.append(base)
        members += (f"{base}.{name}" for name in names)
    # A member that the base lacks is our own, not an override.
    found = {symbol: symbols.find(symbol) for symbol in required + members}
    if missing := sorted({symbol for symbol in required if found[symbol] is None}):
        raise OverlayError(
            f"vLLM {release} lacks code that the overlay rests on: {', '.join(missing)}. "
            "Port or retire what uses it, then run this again. No record was written."
        )
    fingerprints = {symbol: fingerprint(where) for symbol, where in found.items() if where}
    # Huawei numbers each torch-npu after the torch that it is built for.
    return Record(release, torch, torch_npu=torch, symbols=fingerprints)


def _versions(source: Source) -> tuple[str, str]:
    if source.read("vllm/__init__.py") is None:
        raise OverlayError(
            f"{source.path} holds no vllm/ package. Name a version, a wheel, or the folder that "
            "holds vllm/."
        )
    version, torch = source.version(), source.torch_version()
    release = version and release_of(version)
    if not release or not torch:
        raise OverlayError(
            f"{source.path} is not a release that pins torch (vLLM version: {version}, torch: "
            f"{torch}). Name a released version or its wheel."
        )
    return release, torch


def _our_subclasses() -> Iterator[tuple[str, list[str]]]:
    """Each vLLM class that the overlay subclasses, with the names that the subclass defines."""
    ours = Symbols(Folder(_OUR_PACKAGE.parent))
    for path in sorted([*_OUR_PACKAGE.rglob("*.py"), *_OUR_PACKAGE.glob("patches/*/*.py")]):
        parts = path.relative_to(_OUR_PACKAGE.parent).with_suffix("").parts
        module = ours.module(".".join(parts).removesuffix(".__init__"))
        assert module is not None
        imports = module.imports()
        for node in ast.walk(module.tree):
            if isinstance(node, ast.ClassDef):
                for base in (imports.get(name, "") for name in base_names(node)):
                    if base.startswith(("vllm.", "vllm:")):
                        yield base, [name for item in node.body for name in bound_names(item)]
