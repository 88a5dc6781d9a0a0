"""Measures how alike two definitions are, and shows how they differ."""

import ast
import builtins
import copy
import difflib

from ascend_overlay.version_gates.symbols import Definition
from ascend_overlay.version_gates.syntax import Function, is_docstring_or_pass

# In nearly every definition, so they say nothing of kinship.
_COMMON = frozenset({"self", "cls", "torch", *dir(builtins)})


def same_kind(one: Definition, other: Definition) -> bool:
    """Return whether both are functions, both classes or both values."""
    first, second = one.statements[-1], other.statements[-1]
    return all(isinstance(first, s) == isinstance(second, s) for s in (Function, ast.ClassDef))


def similarity(one: Definition, other: Definition) -> float:
    """Return the share of identifiers that two definitions have in common, from 0 to 1."""
    first, second = identifiers(one), identifiers(other)
    if not first | second:
        return float(code_lines(one) == code_lines(other))
    return 2 * len(first & second) / (len(first) + len(second))


def diff(old: Definition, new: Definition) -> list[str]:
    lines = code_lines(old), code_lines(new)
    return list(difflib.unified_diff(*lines, old.symbol, new.symbol, lineterm="", n=2))


def code_lines(definition: Definition) -> list[str]:
    """Return a definition's code in a fixed layout, without comments or docstrings."""
    tree = ast.Module(copy.deepcopy(definition.statements), [])
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [item for item in body if not is_docstring_or_pass(item)] or [ast.Pass()]
    return [line for line in ast.unparse(tree).splitlines() if line.strip()]


def identifiers(definition: Definition) -> set[str]:
    nodes = (node for statement in definition.statements for node in ast.walk(statement))
    names = (getattr(node, key, None) for node in nodes for key in ("id", "attr", "arg", "name"))
    return {name for name in names if name} - _COMMON - {definition.qualname.split(".")[-1]}
