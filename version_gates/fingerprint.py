"""A definition's signature and a digest of its syntax tree.

Comments, docstrings and layout do not count. `ast.dump` is of no use here, as its output changes
between Python versions.
"""

import ast
import hashlib
from typing import NamedTuple

from ascend_overlay.version_gates.symbols import Definition

_NOT_SYNTAX = ("ctx", "kind", "type_comment")


class Fingerprint(NamedTuple):
    signature: str
    digest: str


def fingerprint(definition: Definition) -> Fingerprint:
    digest = hashlib.sha256(_canonical(definition.statements).encode()).hexdigest()
    return Fingerprint(_signature(definition.statements[-1]), digest[:16])


def _signature(node: ast.stmt) -> str:
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
        return f"({ast.unparse(node.args)}){returns}"
    if isinstance(node, ast.ClassDef):
        return f"class({', '.join(map(ast.unparse, node.bases))})"
    return "value"


def _canonical(node: object) -> str:
    if isinstance(node, list):
        return f"[{','.join(_canonical(item) for item in node if not _is_prose(item))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        # Some versions of Python pad an f-string's parts with empty text.
        return "f" + _canonical([part for part in node.values if getattr(part, "value", 0) != ""])
    if isinstance(node, ast.AST):
        fields = (
            f"{name}={_canonical(value)}"
            for name, value in sorted(ast.iter_fields(node))
            if name not in _NOT_SYNTAX and value not in (None, [])
        )
        return f"{type(node).__name__}({','.join(fields)})"
    return ascii(node)


def _is_prose(node: object) -> bool:
    return isinstance(node, ast.Pass) or (
        isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    )
