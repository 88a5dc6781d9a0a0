"""The simulator's environment variables. Free of torch, so that they can be checked early."""

import difflib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from ascend_overlay.simulator.chips import CHIPS

MEMORY_GIB = "ASCEND_OVERLAY_SIM_MEMORY_GIB"
MISSING_OPS = "ASCEND_OVERLAY_SIM_MISSING_OPS"
DEFAULT_MEMORY_GIB = 4


@dataclass(frozen=True)
class Settings:
    memory_bytes: int
    missing_ops: frozenset[str]


def read_settings(environ: Mapping[str, str]) -> Settings:
    """Parse both variables, or raise ValueError. An empty variable counts as unset."""
    return Settings(
        memory_bytes=_memory_bytes(environ.get(MEMORY_GIB, "").strip()),
        missing_ops=_missing_ops(environ.get(MISSING_OPS, "")),
    )


def describe_choices(found: str, allowed: Collection[str]) -> str:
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


def _missing_ops(text: str) -> frozenset[str]:
    known = {name for chip in CHIPS.values() for name in chip.operators}
    names = [name.strip() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in known:
            raise ValueError(
                f"{MISSING_OPS} names {name!r}, which is not a simulated kernel. "
                + describe_choices(name, known)
            )
    return frozenset(names)
