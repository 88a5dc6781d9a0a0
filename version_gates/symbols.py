"""Finds a `module:qualname` in source, through re-exports and inheritance, without running it."""

import ast
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from typing import NamedTuple

from ascend_overlay.errors import OverlayError
from ascend_overlay.version_gates.source import Source

_MAX_HOPS = 32  # ends import cycles


class Definition(NamedTuple):
    module: str
    statements: list[ast.stmt]  # all that bind the name: overloads, branches, later assignments

    @property
    def as_class(self) -> ast.ClassDef | None:
        return next((node for node in self.statements if isinstance(node, ast.ClassDef)), None)


class Module(NamedTuple):
    name: str
    package: str
    tree: ast.Module

    def imports(self) -> dict[str, str]:
        """Local name to `module:name`, for each `from` import outside functions and classes."""
        found: dict[str, str] = {}
        for node in _flatten(self.tree.body):
            if isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + (node.module or ""), self.package)
                found |= {item.asname or item.name: f"{origin}:{item.name}" for item in node.names}
        return found


class Symbols:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._modules: dict[str, Module | None] = {}

    def module(self, name: str) -> Module | None:
        if name not in self._modules:
            self._modules[name] = self._parse(name)
        return self._modules[name]

    def find(self, symbol: str) -> Definition | None:
        module, qualname = symbol.split(":")
        first, *members = qualname.split(".")
        found = self._find_global(module, first, _MAX_HOPS)
        for member in members:
            found = found and self._find_member(found, member, _MAX_HOPS)
        return found

    def _parse(self, name: str) -> Module | None:
        stem = name.replace(".", "/")
        for path, package in (f"{stem}/__init__.py", name), (f"{stem}.py", name.rpartition(".")[0]):
            if (text := self._source.read(path)) is not None:
                try:
                    return Module(name, package, ast.parse(text))
                except (SyntaxError, ValueError) as error:
                    raise OverlayError(
                        f"{path} in {self._source.path} does not parse: {error}. Restore the file."
                    ) from None
        return None

    def _find_global(self, module_name: str, name: str, hops: int) -> Definition | None:
        module = self.module(module_name)
        if module is None or hops == 0:
            return None
        if statements := _bindings(module.tree.body, name):
            return Definition(module_name, statements)
        if origin := module.imports().get(name):
            origin_module, origin_name = origin.split(":")
            return self._find_global(origin_module, origin_name, hops - 1)
        return None

    def _find_member(self, owner: Definition, name: str, hops: int) -> Definition | None:
        if owner.as_class is None or hops == 0:
            return None
        if statements := _bindings(owner.as_class.body, name):
            return Definition(owner.module, statements)
        for base_name in base_names(owner.as_class):
            base = self._find_global(owner.module, base_name, _MAX_HOPS)
            if base and (found := self._find_member(base, name, hops - 1)):
                return found
        return None


def base_names(node: ast.ClassDef) -> list[str]:
    bases = (base.value if isinstance(base, ast.Subscript) else base for base in node.bases)
    return [base.id for base in bases if isinstance(base, ast.Name)]


def bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Assign):
        return [target.id for target in node.targets if isinstance(target, ast.Name)]
    if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
        return [node.target.id]
    return []


def _bindings(body: Iterable[ast.stmt], name: str) -> list[ast.stmt]:
    return [node for node in _flatten(body) if name in bound_names(node)]


def _flatten(body: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """The statements of one scope, those under `if`, `try` and `with` included."""
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.With | ast.ExceptHandler):
            yield from _flatten(ast.iter_child_nodes(node))
        elif isinstance(node, ast.stmt):
            yield node
