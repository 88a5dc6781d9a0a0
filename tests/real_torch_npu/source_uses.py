"""Where source code uses torch_npu, found in its syntax tree."""

import ast
from typing import NamedTuple

from tests.support.processes import ROOT

PACKAGE = ROOT / "ascend_overlay"
_ROOTS = ("torch_npu.", "torch.npu.", "torch.ops.npu.", "torch.ops.atb.")


class Use(NamedTuple):
    name: str  # dotted
    where: str
    assigned: bool = False
    positional: int = 0
    keywords: tuple = ()
    complete: bool = False  # a call whose every argument is written out


def uses_in_product():
    files = [*PACKAGE.rglob("*.py"), *(ROOT / "patches").rglob("*.py")]
    return _uses_in(file for file in files if not file.is_relative_to(PACKAGE / "simulator"))


def operators_in_devices():
    """All that is not the runtime's."""
    names = {use.name for use in _uses_in((PACKAGE / "devices").rglob("*.py"))}
    runtime = ("torch_npu.npu.", "torch_npu.profiler.", "torch.npu.")
    return {name.removeprefix("torch_npu.") for name in names if not name.startswith(runtime)}


def _uses_in(files):
    return [use for file in files for use in uses(file.read_text(), file.relative_to(ROOT))]


def uses(source, file="<text>"):
    nodes = list(ast.walk(ast.parse(source)))
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    imported = dict(pair for node in nodes for pair in _imports(node))
    found = []
    for node in nodes:
        name, parent = _dotted(node, imported), parents.get(node)
        if name and name.startswith(_ROOTS) and not isinstance(parent, ast.Attribute):
            use = Use(name, f"{file}:{node.lineno}", assigned=isinstance(node.ctx, ast.Store))
            found.append(_with_arguments(use, node, parent, imported))
    return found


def _imports(node):
    if isinstance(node, ast.Import):
        tops = [(alias, alias.name.partition(".")[0]) for alias in node.names]
        return [(a.asname, a.name) if a.asname else (top, top) for a, top in tops]
    if isinstance(node, ast.ImportFrom):
        return [(a.asname or a.name, f"{node.module}.{a.name}") for a in node.names]
    return []


def _dotted(node, imported):
    if isinstance(node, ast.Name):
        return imported.get(node.id)
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value, imported)):
        return f"{owner}.{node.attr}"
    return None


def _with_arguments(use, node, call, imported):
    if not isinstance(call, ast.Call):
        return use
    if call.func is node:
        args = call.args
    elif _dotted(call.func, imported) == "functools.partial" and call.args[0] is node:
        args = call.args[1:]
    else:
        return use
    positional = sum(not isinstance(arg, ast.Starred) for arg in args)
    keywords = tuple(keyword.arg for keyword in call.keywords if keyword.arg)
    complete = call.func is node and positional + len(keywords) == len(args + call.keywords)
    return use._replace(positional=positional, keywords=keywords, complete=complete)
