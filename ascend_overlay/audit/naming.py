"""Explains a symbol that a release does not have, with the nearest that it does."""

import difflib
from collections.abc import Iterable

from ascend_overlay.audit.release import ReleaseSymbols
from ascend_overlay.errors import OverlayError
from ascend_overlay.version_gates.syntax import extend

_MOST = 5


def unknown_symbol(text: str, old: ReleaseSymbols, new: ReleaseSymbols) -> OverlayError:
    if ":" in text and new.find(text):
        return OverlayError(f"{text} is not in vLLM {old.label}. It is new in {new.label}.")
    if old.source.file_of(module := text.replace(":", ".")):
        return OverlayError(f"{module} is a module. Name a symbol in it, as {module}:NAME.")
    meant = nearest_symbols(text, old)
    hint = f"Did you mean {' or '.join(meant)}?" if meant else "Name it as module:qualname."
    return OverlayError(f"vLLM {old.label} has no symbol {text}. {hint}")


def nearest_symbols(text: str, release: ReleaseSymbols) -> list[str]:
    return _nearest(text, release)[:_MOST]


def _nearest(text: str, release: ReleaseSymbols) -> list[str]:
    if ":" not in text:  # all dots, or with no module
        if text.startswith("vllm."):
            text = release.normalize(text.replace(".", ":", 1))
            return [text] if release.find(text) else _nearest(text, release)
        text = f":{text}"
    module_name, qualname = text.split(":")
    first, *members = qualname.split(".")
    if members and (owner := release.find(f"{module_name}:{first}")):
        names = release.member_names(owner)
        return [f"{module_name}:{first}.{name}" for name in _close(members[0], names)]
    places = [extend(found.symbol, members) for found in release.definitions_named(first)]
    for module in filter(None, map(release.module, _close(module_name, release.source.modules))):
        places += (extend(f"{module.name}:{n}", members) for n in _close(first, module.bindings))
    return [place for place in dict.fromkeys(places) if release.find(place)]


def _close(name: str, known: Iterable[str]) -> list[str]:
    names = set(known)
    return [name] if name in names else difflib.get_close_matches(name, names)
