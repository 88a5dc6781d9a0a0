"""What the pool's scheduler tells its workers."""

from typing import NamedTuple

from ascend_overlay.connectors.groups import Group
from ascend_overlay.connectors.loan import Terms
from ascend_overlay.connectors.pool.objects import Format

# For each kind of cache, block hashes by position.
Hashes = dict[Group, dict[int, str]]


class Share(NamedTuple):
    """Workers that hold the same heads have the same keys, and take turns to write them."""

    format: Format
    turn: int
    turns: int


class Setup(NamedTuple):
    """Comes once. Workers take their keys from it, so cannot disagree with the scheduler."""

    shares: list[list[Share]]  # each worker's


class Load(NamedTuple):
    terms: Terms
    hashes: Hashes


class Save(NamedTuple):
    terms: Terms
    hashes: Hashes


class Verdict(NamedTuple):
    """Whether the step that computed a save's blocks was sound on every worker."""

    loan: int
    is_sound: bool


class AtStake(NamedTuple):
    """The blocks that are wrong if one of this step's loads fails."""

    ids: set[int]
