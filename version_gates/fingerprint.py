"""Computes a symbol's signature, a digest of its syntax tree, and where it is defined.

Comments, docstrings and layout do not count. `ast.dump` is of no use here, as its output changes
between Python versions.
"""

import ast
import hashlib
from functools import cache
from typing import NamedTuple

from ascend_overlay.version_gates.symbols import Definition, Symbols
from ascend_overlay.version_gates.syntax import Function, dotted, flatten, is_docstring_or_pass

_NOT_SYNTAX = ("ctx", "kind", "type_comment")
_BINDING_DECORATORS = ("staticmethod", "classmethod", "property", "cached_property")


class Fingerprint(NamedTuple):
    signature: str
    digest: str
    home: str


def fingerprint(symbols: Symbols, symbol: str) -> Fingerprint | None:
    found = symbols.find(symbol)
    if found is None:
        return None
    digest = hashlib.sha256(_canonical(found.statements).encode()).hexdigest()
    return Fingerprint(signature(symbols, found), digest[:16], symbols.home(symbol))


def signature(symbols: Symbols, definition: Definition) -> str:
    """Describe how a symbol is called. Annotations change no call, so they count as body."""
    if definition.as_class:
        return f"class{_constructor(symbols, definition)}"
    if definition.is_instance_attribute:
        return "attribute"
    node = definition.statements[-1]
    if not isinstance(node, Function):
        return "value"
    first = definition.statements[0]  # a property's setter comes after it
    decorators = [name for item in getattr(first, "decorator_list", []) for name in dotted(item)]
    words = [f"@{name}" for name in decorators if name in _BINDING_DECORATORS]
    if isinstance(node, ast.AsyncFunctionDef):
        words.append("async")
    return " ".join([*words, _parameters(node.args)])


def _constructor(symbols: Symbols, definition: Definition) -> str:
    """Return the parameters of `__init__`, or without one the fields, as a dataclass has them."""
    initializer = symbols.member(definition, "__init__")
    if initializer and isinstance(node := initializer.statements[-1], Function):
        return _parameters(node.args)
    fields = {
        item.target.id: "=..." if item.value else ""
        for _, ancestor in reversed(list(symbols.mro(definition)))
        for item in flatten(ancestor.body)
        if isinstance(item, ast.AnnAssign)
        and isinstance(item.target, ast.Name)
        and "ClassVar" not in dotted(getattr(item.annotation, "value", item.annotation))
    }
    return f"({', '.join(name + default for name, default in fields.items())})"


def _parameters(given: ast.arguments) -> str:
    bare = ast.arguments(
        posonlyargs=[ast.arg(item.arg) for item in given.posonlyargs],
        args=[ast.arg(item.arg) for item in given.args],
        vararg=given.vararg and ast.arg(given.vararg.arg),
        kwonlyargs=[ast.arg(item.arg) for item in given.kwonlyargs],
        kw_defaults=given.kw_defaults,
        kwarg=given.kwarg and ast.arg(given.kwarg.arg),
        defaults=given.defaults,
    )
    return f"({ast.unparse(bare)})"


def _canonical(node: object) -> str:
    if isinstance(node, list):
        return (
            f"[{','.join([_canonical(item) for item in node if not is_docstring_or_pass(item)])}]"
        )
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.Name):  # the commonest, so spared the general rule
        return f"Name(id={node.id!a})"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        # Some versions of Python pad an f-string's parts with empty text.
        return "f" + _canonical([part for part in node.values if getattr(part, "value", 0) != ""])
    fields = [
        f"{name}={_canonical(value)}"
        for name in _syntax_fields(node._fields)
        if (value := getattr(node, name, None)) is not None and value != []
    ]
    return f"{type(node).__name__}({','.join(fields)})"


@cache
def _syntax_fields(fields: tuple[str, ...]) -> list[str]:
    return sorted(name for name in fields if name not in _NOT_SYNTAX)
