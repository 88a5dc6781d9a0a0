"""Finds a `module:qualname` in source, through re-exports and inheritance, without running it."""

import ast
import warnings
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from ascend_overlay.errors import OverlayError
from ascend_overlay.version_gates.source import SourceTree
from ascend_overlay.version_gates.syntax import (
    Module,
    base_names,
    bindings,
    dotted,
    extend,
    instance_attributes,
)


class Definition(NamedTuple):
    module: str
    qualname: str
    statements: list[ast.stmt]
    is_instance_attribute: bool = False  # assigned on `self`, and not in the body of its class

    @property
    def symbol(self) -> str:
        return f"{self.module}:{self.qualname}"

    @property
    def as_class(self) -> ast.ClassDef | None:
        return next((node for node in self.statements if isinstance(node, ast.ClassDef)), None)


class Symbols:
    def __init__(self, source: SourceTree) -> None:
        self.source = source
        self.parsed: dict[str, Module | None] = {}
        self._searching: set[tuple[str, str]] = set()  # ends import cycles
        self._attributes = cache(instance_attributes)

    def module(self, name: str) -> Module | None:
        if name not in self.parsed:
            self.parsed[name] = self._parse(name)
        return self.parsed[name]

    def find(self, symbol: str) -> Definition | None:
        module, qualname = self.normalize(symbol).split(":")
        first, *members = qualname.split(".")
        found = self._find_global(module, first)
        for member in members:
            found = found and self.member(found, member)
        return found

    def home(self, symbol: str) -> str:
        """Return the symbol's name in the module that defines it, or that defines its class."""
        module, qualname = self.normalize(symbol).split(":")
        first, *members = qualname.split(".")
        found = self._find_global(module, first)
        return extend(found.symbol, members) if found else symbol

    def normalize(self, path: str) -> str:
        """Return `vllm.envs:X` for `vllm:envs.X`, and `vllm.envs:` for the module itself."""
        module, qualname = path.split(":")
        first, _, rest = qualname.partition(".")
        inner = f"{module}.{first}"
        if first and self.source.file_of(inner) and not self._find_global(module, first):
            return self.normalize(f"{inner}:{rest}")
        return path

    def member(self, owner: Definition, name: str) -> Definition | None:
        """Find a member in a class's body or its ancestors', or else among their attributes."""
        for ancestor, node in self.mro(owner):
            if statements := bindings(node.body).get(name):
                return Definition(ancestor.module, f"{ancestor.qualname}.{name}", statements)
        for ancestor, node in self.mro(owner):
            if statements := self._attributes(node).get(name):
                qualname = f"{ancestor.qualname}.{name}"
                return Definition(ancestor.module, qualname, statements, is_instance_attribute=True)
        return None

    def member_names(self, owner: Definition) -> Iterator[str]:
        """Yield every name that `member` can find in a class."""
        for _, node in self.mro(owner):
            yield from bindings(node.body)
            yield from self._attributes(node)

    def mro(self, start: Definition) -> Iterator[tuple[Definition, ast.ClassDef]]:
        """Yield a class, then its ancestors in this source. A shared one follows its subclasses."""
        if start.as_class is None:
            return
        yield start, start.as_class  # often enough, and then no base is parsed
        seen = {start.symbol}
        bases_first = []

        def climb(module: str, node: ast.ClassDef) -> None:
            for names in reversed(base_names(node)):
                base = self.resolve(module, names)
                if base and base.as_class and base.symbol not in seen:
                    seen.add(base.symbol)
                    climb(base.module, base.as_class)
                    bases_first.append((base, base.as_class))

        climb(start.module, start.as_class)
        yield from reversed(bases_first)

    def resolve(self, module_name: str, names: list[str]) -> Definition | None:
        """Find what `a.b.c` means at the top level of a module."""
        module = self.module(module_name)
        if module and names[0] in module.imports and names[0] not in module.bindings:
            return self.find(extend(module.imports[names[0]], names[1:]))
        return self.find(extend(f"{module_name}:", names))

    def _parse(self, name: str) -> Module | None:
        path = self.source.file_of(name)
        if path is None:
            return None
        text = self.source.read(path) or ""
        try:
            with warnings.catch_warnings(action="ignore"):  # of another project's escapes
                tree = ast.parse(text)
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise OverlayError(
                f"{path} in {self.source.path} does not parse: {error}.", fix="Restore the file."
            ) from None
        package = name if path.endswith("/__init__.py") else name.rpartition(".")[0]
        return Module(name, package, text, tree)

    def _find_global(self, module_name: str, name: str) -> Definition | None:
        module = self.module(module_name) if name else None
        if module is None or (module_name, name) in self._searching:
            return None
        self._searching.add((module_name, name))
        try:
            if statements := module.bindings.get(name):
                return self._alias(module, statements) or Definition(module_name, name, statements)
            if origin := module.imports.get(name):
                return self._find_global(*origin.split(":"))
            sources = filter(None, map(self.module, module.star_imports))
            starred = (self._find_global(m.name, name) for m in sources if m.exports(name))
            return next(filter(None, starred), None)
        finally:
            self._searching.discard((module_name, name))

    def _alias(self, module: Module, statements: list[ast.stmt]) -> Definition | None:
        """Find the definition that `Old = New` re-exports."""
        match statements:
            case [ast.Assign(value=value)] if names := dotted(value):
                found = self.resolve(module.name, names)
                return found if found and "." not in found.qualname else None
        return None
