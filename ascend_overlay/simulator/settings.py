"""Parses the simulator's environment variables, without importing torch."""

import difflib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ascend_overlay.simulator.chips import GRAPH_UPDATES, GRAPHS, LONG_QUERIES
from ascend_overlay.simulator.kernel_registry import kernel_names

MEMORY_GIB = "ASCEND_OVERLAY_SIM_MEMORY_GIB"
MISSING_OPS = "ASCEND_OVERLAY_SIM_MISSING_OPS"
WRONG_OPS = "ASCEND_OVERLAY_SIM_WRONG_OPS"
VISIBLE_CARDS = "ASCEND_RT_VISIBLE_DEVICES"
DEFAULT_MEMORY_GIB = 4
CARDS_ON_THE_HOST = 8


@dataclass(frozen=True)
class Settings:
    """Holds the card's size, and the kernels that are to be missing or wrong."""

    memory_bytes: int
    missing_ops: frozenset[str]
    wrong_ops: frozenset[str]


def read_settings(environ: Mapping[str, str]) -> Settings:
    """Parse the variables, or raise ValueError. An empty variable counts as unset."""
    return Settings(
        memory_bytes=_memory_bytes(environ.get(MEMORY_GIB, "").strip()),
        missing_ops=_listed_kernels(MISSING_OPS, environ),
        wrong_ops=_listed_kernels(WRONG_OPS, environ),
    )


def visible_cards(environ: Mapping[str, str]) -> list[int]:
    """Return the numbers of the visible cards.

    The list ends before the first entry that names no card, or names one again.
    """
    if VISIBLE_CARDS not in environ:
        return list(range(CARDS_ON_THE_HOST))
    cards: list[int] = []
    for entry in map(str.strip, environ[VISIBLE_CARDS].split(",")):
        if not entry.isdecimal() or int(entry) >= CARDS_ON_THE_HOST or int(entry) in cards:
            break
        cards.append(int(entry))
    return cards


def describe_choices(found: str, allowed: Collection[str]) -> str:
    """Return the part of an error message that lists the allowed values and the nearest one."""
    nearest = difflib.get_close_matches(found.lower(), allowed, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"Allowed: {', '.join(sorted(allowed))}.{hint}"


def _memory_bytes(text: str) -> int:
    try:
        size = float(text or DEFAULT_MEMORY_GIB) * 2**30
    except ValueError:
        size = math.nan
    if not 1 <= size < math.inf:
        raise ValueError(
            f"{MEMORY_GIB} is {text!r}. Allowed: a positive number of GiB, such as 4 or 0.5."
        )
    return int(size)


def _listed_kernels(variable: str, environ: Mapping[str, str]) -> frozenset[str]:
    """Return the kernels that a variable lists, or raise ValueError for an unknown one."""
    names = [name.strip() for name in environ.get(variable, "").split(",") if name.strip()]
    if not names:
        return frozenset()
    known = kernel_names() | {GRAPHS, GRAPH_UPDATES}
    if variable == WRONG_OPS:
        known |= {name + LONG_QUERIES for name in known if "splitfuse" in name}
    for name in names:
        if name not in known:
            raise ValueError(
                f"{variable} names {name!r}, which is not a simulated kernel. "
                + describe_choices(name, known)
            )
    return frozenset(names)
