"""Finds where a symbol went that is no longer under its old name."""

import difflib
import re
from collections.abc import Iterator

from ascend_overlay.audit.release import ReleaseSymbols
from ascend_overlay.audit.similarity import identifiers, same_kind, similarity
from ascend_overlay.version_gates.fingerprint import Fingerprint, fingerprint
from ascend_overlay.version_gates.symbols import Definition
from ascend_overlay.version_gates.syntax import extend

_SAME_CODE = 0.6  # the similarity from which a namesake counts as the symbol itself
_LIKELY = 0.25  # the score from which a newcomer is worth suggesting
_MOST_SUGGESTIONS = 3
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+")


def new_place(before: Fingerprint, old: ReleaseSymbols | None, new: ReleaseSymbols) -> str | None:
    """Return a symbol's name in the module that it, or its class, moved to.

    A shared name alone does not count as a move.
    """
    module, qualname = before.home.split(":")
    first, *members = qualname.split(".")
    if members and new.find(f"{module}:{first}"):
        return None
    namesakes = list(new.definitions_named(first))
    if was := old and old.find(f"{module}:{first}"):
        assert old is not None
        places = [
            extend(moved.symbol, members) for moved in _moved_definitions(was, namesakes, old, new)
        ]
        return next(filter(new.find, places), None)
    # With only a record to go by, the code must be the very same.
    found = (fingerprint(new, extend(other.symbol, members)) for other in namesakes)
    return next((now.home for now in found if now and now.digest == before.digest), None)


def successors(was: Definition, old: ReleaseSymbols, new: ReleaseSymbols) -> list[str]:
    """Return the new symbols near a removed one that resemble it, likeliest first."""
    taken_up = _named_by_former_callers(was, old, new)

    def score(candidate: Definition) -> float:
        names = [item.qualname.split(".")[-1] for item in (was, candidate)]
        words = difflib.SequenceMatcher(
            a=_WORD.findall(names[0]), b=_WORD.findall(names[1])
        ).ratio()
        return (words + 2 * similarity(was, candidate) + (names[1] in taken_up)) / 4

    scores = {c.symbol: score(c) for c in _added_nearby(was, old, new) if same_kind(was, c)}
    likely = [symbol for symbol, points in scores.items() if points >= _LIKELY]
    return sorted(likely, key=lambda symbol: (-scores[symbol], symbol))[:_MOST_SUGGESTIONS]


def _named_by_former_callers(was: Definition, old: ReleaseSymbols, new: ReleaseSymbols) -> set[str]:
    """Return the identifiers now used by the symbol's former callers in its own module."""
    module, name = old.module(was.module), was.qualname.split(".")[-1]
    places = [f"{was.module}:{other}" for other in module.bindings] if module else []
    callers = (place for place in places if (then := old.find(place)) and name in identifiers(then))
    return {word for now in filter(None, map(new.find, callers)) for word in identifiers(now)}


def _moved_definitions(
    was: Definition, namesakes: list[Definition], old: ReleaseSymbols, new: ReleaseSymbols
) -> list[Definition]:
    # One that stood beside it in the old release is another symbol, however alike.
    arrivals = [
        other
        for other in namesakes
        if same_kind(was, other) and not ((then := old.find(other.symbol)) and then != was)
    ]
    arrivals.sort(key=lambda other: similarity(was, other), reverse=True)
    return [
        other
        for other in arrivals
        if similarity(was, other) >= _SAME_CODE or _took_its_importers(was, other, old, new)
    ]


def _took_its_importers(
    was: Definition, other: Definition, old: ReleaseSymbols, new: ReleaseSymbols
) -> bool:
    name = was.qualname
    for module in new.mentioning(r"\bimport\b", name, other.module):
        if any(new.find(path) == other for path in module.all_imports.get(name, ())):
            earlier = old.module(module.name)
            if earlier and any(old.find(path) == was for path in earlier.all_imports.get(name, ())):
                return True
    return False


def _added_nearby(
    was: Definition, old: ReleaseSymbols, new: ReleaseSymbols
) -> Iterator[Definition]:
    owner, _, name = was.qualname.rpartition(".")
    if owner and (now := new.find(f"{was.module}:{owner}")):
        places = [f"{was.module}:{owner}.{member}" for member in new.member_names(now)]
    elif owner:
        owner_was = old.find(f"{was.module}:{owner}")
        places = (
            [f"{moved}.{name}" for moved in successors(owner_was, old, new)] if owner_was else []
        )
    else:
        modules = filter(None, map(new.module, _modules_in_place_of(was.module, old, new)))
        places = [f"{m.name}:{other}" for m in modules for other in [*m.bindings, *m.imports]]
    return filter(None, (new.find(place) for place in places if not old.find(place)))


def _modules_in_place_of(module: str, old: ReleaseSymbols, new: ReleaseSymbols) -> list[str]:
    """Return the module itself, and those that are new in its package."""
    package = module.rpartition(".")[0]
    arrived = new.source.modules.keys() - old.source.modules.keys()
    return [module, *sorted(name for name in arrived if name.rpartition(".")[0] == package)]
