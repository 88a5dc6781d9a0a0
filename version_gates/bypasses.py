"""Finds the overrides in vLLM's subclasses that a patch of the base's method does not reach."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property

from ascend_overlay.version_gates.symbols import Definition, Symbols
from ascend_overlay.version_gates.syntax import bindings

_CLASS = re.compile(rb"\nclass (\w+)(?:\[[^\]]*\])?\(([^)]*)\)")
_WORD = re.compile(rb"\w+")


class Bypasses:
    """A search for such overrides. It finds subclasses by text, as parsing all of vLLM is slow."""

    def __init__(self, vllm: Symbols) -> None:
        self._vllm = vllm

    def of(self, symbol: str) -> Iterator[str]:
        """Yield the overrides of a method that never call it."""
        owner_symbol, _, name = symbol.rpartition(".")
        # A subclass nearly always reaches its base's constructor, by one road or another.
        if ":" not in owner_symbol or name == "__init__":
            return
        if (owner := self._vllm.find(owner_symbol)) is None:
            return
        for subclass in self._candidates(owner, name):
            statements = subclass.as_class and bindings(subclass.as_class.body).get(name)
            if statements and not _calls_up(statements, name):
                ancestors = [ancestor for ancestor, _ in self._vllm.mro(subclass)][1:]
                if owner in ancestors:
                    yield f"{subclass.symbol}.{name}"

    def _candidates(self, owner: Definition, member: str) -> Iterator[Definition]:
        source = self._vllm.source
        waiting = [owner.qualname]
        seen = set()
        while waiting:
            for module, name in self._subclasses.get(waiting.pop().encode(), ()):
                if (module, name) not in seen:
                    seen.add((module, name))
                    waiting.append(name)
                    text = source.read(source.modules[module]) or ""
                    if member in text and (found := self._vllm.find(f"{module}:{name}")):
                        yield found

    @cached_property
    def _subclasses(self) -> dict[bytes, list[tuple[str, str]]]:
        """Map the name of each base of a top-level class to its subclasses' modules and names."""
        subclasses = defaultdict(list)
        for module, file in self._vllm.source.modules.items():
            for name, bases in _CLASS.findall(b"\n" + (self._vllm.source.read_bytes(file) or b"")):
                for base in _WORD.findall(bases):
                    subclasses[base].append((module, name.decode()))
        return subclasses


def _calls_up(statements: list[ast.stmt], name: str) -> bool:
    """Return whether the code calls `super().name(...)` or `Base.name(self, ...)`."""
    for node in (inner for statement in statements for inner in ast.walk(statement)):
        match node:
            case ast.Attribute(ast.Call(ast.Name("super")), called) | ast.Call(
                ast.Attribute(_, called), [ast.Name("self"), *_]
            ) if called == name:
                return True
    return False
