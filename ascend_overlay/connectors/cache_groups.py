"""Maps a request's tokens to the blocks of each KV cache group."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ascend_overlay.math_utils import cdiv

# For each group, block ids by position in the request's block table. Peers exchange positions,
# as their block ids differ.
Blocks = tuple[dict[int, int], ...]


class CacheGroup(NamedTuple):
    """What the connectors need to know of one of vLLM's KV cache groups."""

    block_size: int
    lookback: int | None  # how many earlier tokens a token attends to; None for all
    is_state: bool  # it holds recurrent states, not K and V

    @property
    def kind(self) -> str:
        if self.is_state:
            return "state"
        return "full" if self.lookback is None else f"window{self.lookback + 1}"

    def needed(self, start: int, stop: int) -> range:
        """Return the positions to load to continue at token `stop`, given tokens up to `start`.

        With blocks of 16 and a lookback of 39, `needed(0, 100)` covers tokens 61 to 99: range(3,
        7).
        """
        if self.lookback is not None:
            start = max(start, stop - self.lookback)
        return range(start // self.block_size, cdiv(stop, self.block_size))


def pick(tables: Sequence[Sequence[int]], positions: Iterable[Iterable[int]]) -> Blocks:
    """Select `positions` from each group's block table, leaving out vLLM's null block."""
    return tuple(
        {position: table[position] for position in wanted if table[position]}
        for table, wanted in zip(tables, positions, strict=True)
    )


def ids_in(blocks: Blocks) -> list[int]:
    return [block for group in blocks for block in group.values()]
