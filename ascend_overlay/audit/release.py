"""Searches all of a release's source for symbols."""

import re
from collections.abc import Iterator
from functools import cached_property

from ascend_overlay.version_gates.symbols import Definition, Symbols
from ascend_overlay.version_gates.syntax import Module


class ReleaseSymbols(Symbols):
    """A release's symbols, with a text search that spares parsing all of vLLM."""

    @cached_property
    def label(self) -> str:
        return self.source.version() or str(self.source.path)

    def mentioning(self, pattern: str, word: str, near: str = "vllm") -> Iterator[Module]:
        """Yield the modules whose text holds `word` and matches `pattern`, cheapest first."""
        needle, search = word.encode(), re.compile(pattern.encode(), re.MULTILINE).search
        for names in self._search_order(near):
            texts = {name: text for name in names if needle in (text := self._text(name))}
            for name in sorted(texts, key=lambda name: (len(texts[name]), name)):
                if search(texts[name]) and (module := self.module(name)):
                    yield module

    def _search_order(self, centre: str) -> Iterator[set[str]]:
        """Yield the modules that are parsed already, then ever wider packages around one."""
        left = set(self.source.modules)
        ring = left & self.parsed.keys()
        while left:
            yield ring
            left -= ring
            ring = {name for name in left if name.startswith(centre)}
            centre = centre.rpartition(".")[0]

    def _text(self, module: str) -> bytes:
        return self.source.read_bytes(self.source.modules[module]) or b""

    def definitions_named(self, name: str) -> Iterator[Definition]:
        """Yield the top-level definitions of that name, in any module."""
        word = re.escape(name)
        for module in self.mentioning(rf"\b(def|class) {word}\b|^\s*{word}\s*[:=]", name):
            if name in module.bindings and (found := self.find(f"{module.name}:{name}")):
                yield found
