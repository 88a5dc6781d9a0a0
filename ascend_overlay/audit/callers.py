"""Finds whether vLLM still uses a symbol. A patch on one that nothing uses does nothing."""

import ast
import re

from ascend_overlay.audit.release import ReleaseSymbols
from ascend_overlay.version_gates.symbols import Definition
from ascend_overlay.version_gates.syntax import Function, Module, dotted, extend


def is_used(release: ReleaseSymbols, definition: Definition) -> bool:
    owner, _, name = definition.qualname.rpartition(".")
    if owner and name.startswith("__") and name.endswith("__"):  # Python itself calls these
        found = release.find(f"{definition.module}:{owner}")
        return found is not None and is_used(release, found)
    word = re.escape(name)
    if owner:
        modules = release.mentioning(rf"""[.'"]\s*{word}\b""", name, definition.module)
        return any(_uses_member(module, name) for module in modules)
    modules = release.mentioning(rf"(?<!def )\b{word}\b", name, definition.module)
    return any(_uses_global(release, module, definition) for module in modules)


def _uses_member(module: Module, name: str) -> bool:
    """Return whether a module uses a member of that name, on any object.

    Source does not tell an object's type. A string counts too, as vLLM calls methods by name.
    """

    # An override that calls it is itself called only if something else calls that name.
    def is_namesake(node: ast.AST) -> bool:
        return isinstance(node, Function) and node.name == name

    return any(
        (isinstance(node, ast.Attribute) and node.attr == name)
        or (isinstance(node, ast.Constant) and node.value == name)
        for node in module.nodes_around(name, skip=is_namesake)
    )


def _uses_global(release: ReleaseSymbols, module: Module, definition: Definition) -> bool:
    name, imports = definition.qualname, module.all_imports
    aliases = {alias for alias, paths in imports.items() if any(p.endswith(name) for p in paths)}
    for node in module.nodes_around(name, *aliases, skip=definition.statements.__contains__):
        if (names := dotted(node)) and names[-1] in (name, *aliases):
            paths = [extend(path, names[1:]) for path in imports.get(names[0], ())]
            if definition in map(release.find, [*paths, extend(f"{module.name}:", names)]):
                return True
    return False
