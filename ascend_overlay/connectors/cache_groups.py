"""Which blocks of each cache group hold which tokens."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

# For each group, block ids by position. Peers speak of positions, as their ids and groups differ.
Blocks = tuple[dict[int, int], ...]


class CacheGroup(NamedTuple):
    block_size: int
    window: int | None  # how many earlier tokens a token sees, if not all
    is_state: bool

    @property
    def kind(self) -> str:
        if self.is_state:
            return "state"
        return "full" if self.window is None else f"window{self.window + 1}"

    def needed(self, start: int, stop: int) -> range:
        """The positions that going on from token `stop` takes, for one who has up to `start`."""
        if self.window is not None:
            start = max(start, stop - self.window)
        return range(start // self.block_size, -(-stop // self.block_size))


def pick(tables: Sequence[Sequence[int]], positions: Iterable[Iterable[int]]) -> Blocks:
    """Leaves out block 0, which stands in a table where a request has none."""
    return tuple(
        {position: table[position] for position in wanted if table[position]}
        for table, wanted in zip(tables, positions, strict=True)
    )


def ids_in(blocks: Blocks) -> list[int]:
    return [block for group in blocks for block in group.values()]
