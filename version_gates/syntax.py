"""Finds what one parsed module binds, imports and refers to."""

import ast
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Module:
    name: str
    package: str
    text: str
    tree: ast.Module

    @cached_property
    def bindings(self) -> dict[str, list[ast.stmt]]:
        return bindings(self.tree.body)

    @cached_property
    def imports(self) -> dict[str, str]:
        """Map each name that is imported outside functions and classes to its origin."""
        return {
            name: path
            for node in flatten(self.tree.body)
            for name, path in self.imported_names(node)
        }

    @cached_property
    def star_imports(self) -> list[str]:
        brought = (item for node in flatten(self.tree.body) for item in self.imported_names(node))
        return [path.removesuffix(":*") for name, path in brought if name == "*"]

    def exports(self, name: str) -> bool:
        """Return whether `import *` takes that name, if it is bound here."""
        if "__all__" not in self.bindings:
            return not name.startswith("_")
        match self.bindings["__all__"]:
            case [ast.Assign(value=ast.List(items) | ast.Tuple(items))] if self.text.count(
                "__all__"
            ) == 1 and all(isinstance(i, ast.Constant) for i in items):
                return any(getattr(item, "value", None) == name for item in items)
        return True  # it is computed, or added to

    @cached_property
    def all_imports(self) -> dict[str, set[str]]:
        """Map each imported name to its origins, with the imports inside functions."""
        found: dict[str, set[str]] = {}
        for node in self.nodes_around("import "):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name, path in self.imported_names(node):
                    found.setdefault(name, set()).add(path)
        return found

    def nodes_around(
        self, *words: str, skip: Callable[[ast.AST], bool] = lambda _: False
    ) -> Iterator[ast.AST]:
        """Yield the nodes of the statements that hold one of `words`: far fewer than all nodes."""
        hits = [n for word in words for n, line in enumerate(self._lines, 1) if word in line]
        hits.sort()
        waiting: list[ast.AST] = [self.tree]
        while waiting:
            node = waiting.pop()
            if isinstance(node, ast.stmt):
                first = min(item.lineno for item in [node, *getattr(node, "decorator_list", [])])
                if bisect_left(hits, first) == bisect_right(hits, node.end_lineno or first):
                    continue
                if skip(node):
                    continue
            yield node
            waiting += ast.iter_child_nodes(node)

    @cached_property
    def _lines(self) -> list[str]:
        # As the parser counts them. `splitlines` also breaks at a form feed.
        return self.text.replace("\r\n", "\n").replace("\r", "\n").split("\n")

    def imported_names(self, node: ast.AST) -> Iterator[tuple[str, str]]:
        """Yield each name that an import statement binds, with its `module:name` or `module:`."""
        if isinstance(node, ast.ImportFrom):
            parents = self.package.rsplit(".", node.level - 1)[:1] if node.level else []
            origin = ".".join(filter(None, [*parents, node.module]))
            yield from ((item.asname or item.name, f"{origin}:{item.name}") for item in node.names)
        elif isinstance(node, ast.Import):
            for item in node.names:
                module = item.name if item.asname else item.name.partition(".")[0]
                yield item.asname or module, f"{module}:"


def extend(path: str, names: Iterable[str]) -> str:
    """Append names to a symbol: `module:a` and b give `module:a.b`."""
    module, _, qualname = path.partition(":")
    return f"{module}:{'.'.join(filter(None, [qualname, *names]))}"


def dotted(node: ast.AST) -> list[str]:
    """Return the names in `a.b.c`, or an empty list for any other expression."""
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return [node.id, *reversed(names)] if isinstance(node, ast.Name) else []


def base_names(node: ast.ClassDef) -> list[list[str]]:
    bases = (base.value if isinstance(base, ast.Subscript) else base for base in node.bases)
    return list(filter(None, map(dotted, bases)))


def bindings(body: Iterable[ast.stmt]) -> dict[str, list[ast.stmt]]:
    """Map each name of a scope to all that binds it: overloads, branches, later assignments."""
    found: dict[str, list[ast.stmt]] = {}
    for node in flatten(body):
        for name in _bound_names(node):
            found.setdefault(name, []).append(node)
    return found


def instance_attributes(node: ast.ClassDef) -> dict[str, list[ast.stmt]]:
    """Map each name that a class's methods assign on `self` to the statements that do so."""
    found: dict[str, list[ast.stmt]] = {}
    for method in flatten(node.body):
        if isinstance(method, Function):
            for statement in _statements(method):
                for target in _assigned(statement):
                    match target:
                        case ast.Attribute(ast.Name("self"), name):
                            found.setdefault(name, []).append(statement)
    return found


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    """Yield the statements under a node, except those of a class, which has its own `self`."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, ast.ClassDef | ast.expr):
            yield from _statements(child)


def flatten(body: Iterable[ast.AST]) -> Iterator[ast.stmt]:
    """Yield the statements of one scope, those under `if`, `try` and `with` included."""
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.With | ast.ExceptHandler):
            yield from flatten(ast.iter_child_nodes(node))
        elif isinstance(node, ast.stmt):
            yield node


def is_docstring_or_pass(node: object) -> bool:
    return isinstance(node, ast.Pass) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    )


def _bound_names(node: ast.stmt) -> list[str]:
    if isinstance(node, Function | ast.ClassDef):
        return [node.name]
    return [target.id for target in _assigned(node) if isinstance(target, ast.Name)]


def _assigned(node: ast.stmt) -> list[ast.expr]:
    """Return what a statement assigns to, with tuples unpacked."""
    if isinstance(node, ast.Assign):
        return [item for target in node.targets for item in getattr(target, "elts", [target])]
    return [node.target] if isinstance(node, ast.AnnAssign) else []
