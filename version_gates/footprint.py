"""Finds all of vLLM that a package of patches depends on, by reading the package's source."""

import ast
import re
from collections.abc import Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

from ascend_overlay.patching.record import Kind, Patch
from ascend_overlay.version_gates.bypasses import Bypasses
from ascend_overlay.version_gates.source import Folder
from ascend_overlay.version_gates.symbols import Definition, Symbols
from ascend_overlay.version_gates.syntax import Module, base_names, bindings, dotted, extend

# A module is parsed if it imports vLLM, or has a class that could descend from one of vLLM's.
_MAY_USE = re.compile(r"from vllm|import vllm|class \w+ *(\[|\((?!(NamedTuple|ABC|\w*Enum)\)))")


class How(StrEnum):
    PATCHES = "patches"
    SUBCLASSES = "subclasses"
    OVERRIDES = "overrides"
    RELIES_ON = "relies on"
    IMPORTS = "imports"
    CALLS = "calls"  # an inherited member, or one of an imported module or class
    MISSES = "misses"  # an override in vLLM that never calls the patched method

    @property
    def depends_on_body(self) -> bool:
        """Whether any change to the symbol matters, and not only its name and signature."""
        return self in (How.PATCHES, How.SUBCLASSES, How.OVERRIDES, How.RELIES_ON)


class Use(NamedTuple):
    symbol: str
    how: How
    user: str  # a module
    required: bool  # if not, a release that never had the symbol is none the worse


def footprint(patches: Sequence[Patch], release: str, vllm: Symbols) -> list[Use]:
    """Return every use of vLLM in the patches' packages, less patches for other releases."""
    idle = {patch.module for patch in patches} - {p.module for p in patches if p.covers(release)}
    probes = {(patch.module, getattr(patch.probe, "__name__", "")) for patch in patches}
    covering = [patch for patch in patches if patch.covers(release)]
    uses = [use for patch in covering for use in declared_uses(patch, vllm)]
    uses += _missed(covering, vllm)
    for folder in dict.fromkeys(patch.package_folder for patch in patches):
        ours = Symbols(Folder(folder.parent, package=folder.name))
        # What only a probe needs is left out: a probe that breaks says so itself.
        for name, file in ours.source.modules.items():
            if name in idle or name.endswith("probing"):
                continue
            if _MAY_USE.search(ours.source.read(file) or "") and (module := ours.module(name)):
                code = [n for n in module.tree.body if (name, getattr(n, "name", 0)) not in probes]
                uses += _Reader(ours, vllm, module, code).uses()
    # A module has no fingerprint, and matters only when it is gone.
    return sorted({use for use in uses if not use.symbol.endswith(":")})


def declared_uses(patch: Patch, vllm: Symbols) -> Iterator[Use]:
    """Yield the uses that a patch's record names: its targets, and what it relies on."""
    for symbol in _patched_symbols(patch, vllm):
        yield Use(symbol, How.PATCHES, patch.module, required=True)
    for symbol in patch.relies_on:
        yield Use(symbol, How.RELIES_ON, patch.module, required=True)


def _patched_symbols(patch: Patch, vllm: Symbols) -> list[str]:
    """Return a patch's targets in vLLM. A `precede` patch's module counts only once it is gone."""
    if patch.kind is not Kind.PRECEDE:
        return patch.vllm_symbols()
    return [s for s in patch.vllm_symbols() if not vllm.source.file_of(s.replace(":", "."))]


def _missed(patches: Sequence[Patch], vllm: Symbols) -> Iterator[Use]:
    bypasses = Bypasses(vllm)
    for patch in patches:
        if patch.kind.overwrites_target:
            targets = patch.vllm_symbols()
            for override in {found for target in targets for found in bypasses.of(target)}:
                if override not in targets:
                    yield Use(override, How.MISSES, patch.module, required=False)


class _Reader:
    """Finds the uses of vLLM in one of our modules."""

    def __init__(self, ours: Symbols, vllm: Symbols, module: Module, code: list[ast.stmt]) -> None:
        self._ours = ours
        self._vllm = vllm
        self._module = module
        # Most modules never name vLLM, though their classes may descend from its.
        names_vllm = "from vllm" in module.text or "import vllm" in module.text
        self._nodes = [n for top in code for n in ast.walk(top)] if names_vllm else list(code)
        self._imported: dict[str, str] = {}

    def uses(self) -> Iterator[Use]:
        yield from self._imports()
        for node in self._nodes:
            if isinstance(node, ast.ClassDef):
                yield from self._inherited(node)
            elif isinstance(node, ast.Attribute) and (path := self._vllm_path(dotted(node))):
                yield self._use(path, How.CALLS, required=False)

    def _imports(self) -> Iterator[Use]:
        attempts = (node for node in self._nodes if isinstance(node, ast.Try) and node.handlers)
        guarded = {inner for node in attempts for inner in node.body}
        for node in self._nodes:
            for name, path in self._module.imported_names(node):
                if _is_vllm(path) and name != "*":
                    self._imported[name] = path
                    yield self._use(path, How.IMPORTS, required=node not in guarded)
            for item in node.names if isinstance(node, ast.Import) else []:
                # `import vllm.a.b` binds only vllm, yet needs b.
                if _is_vllm(item.name) and not self._vllm.source.file_of(item.name):
                    path = ":".join(item.name.rsplit(".", 1))
                    yield Use(path, How.IMPORTS, self._module.name, node not in guarded)

    def _inherited(self, node: ast.ClassDef) -> Iterator[Use]:
        defined = bindings(node.body)
        for base in self._vllm_bases(node):
            yield self._use(base, How.SUBCLASSES, required=True)
            if found := self._vllm.find(base):
                for ancestor, _ in list(self._vllm.mro(found))[1:]:
                    yield self._use(ancestor.symbol, How.SUBCLASSES, required=False)
            # A member that the base lacks is our own.
            for name in {*defined, *_attributes_of_self(node)}:
                symbol = extend(base, [name])
                # The base's fingerprint covers its instance attributes, and records list none.
                if (member := self._vllm.find(symbol)) and member.is_instance_attribute:
                    continue
                how = How.OVERRIDES if name in defined else How.CALLS
                yield self._use(symbol, how, required=False)

    def _vllm_bases(self, node: ast.ClassDef) -> Iterator[str]:
        """Yield the vLLM classes that a class names as bases, and those that our ancestors name."""
        yield from filter(None, map(self._vllm_path, base_names(node)))
        start = Definition(self._module.name, node.name, [node])
        for ancestor, ancestor_node in list(self._ours.mro(start))[1:]:
            module = self._ours.module(ancestor.module)
            assert module is not None
            for first, *rest in base_names(ancestor_node):
                if _is_vllm(path := module.imports.get(first, "")):
                    yield extend(path, rest)

    def _vllm_path(self, names: list[str]) -> str | None:
        path = self._imported.get(names[0]) if names else None
        return path and extend(path, names[1:])

    def _use(self, path: str, how: How, required: bool) -> Use:
        return Use(self._vllm.normalize(path), how, self._module.name, required)


def _is_vllm(path: str) -> bool:
    return path.startswith(("vllm.", "vllm:"))


def _attributes_of_self(node: ast.ClassDef) -> Iterator[str]:
    for inner in ast.walk(node):
        match inner:
            case ast.Attribute(ast.Name("self" | "cls") | ast.Call(ast.Name("super")), name):
                yield name
