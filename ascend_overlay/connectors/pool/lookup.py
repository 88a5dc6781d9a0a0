"""Finds how much of a prompt the pool has. A thread asks, so a dead master stalls nothing."""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from ascend_overlay.connectors.cache_groups import CacheGroup
from ascend_overlay.connectors.clock import Clock
from ascend_overlay.connectors.errors import TransferFailure, failure_of
from ascend_overlay.connectors.hashing import PrefixHashes
from ascend_overlay.connectors.pool.format import ObjectFormat
from ascend_overlay.connectors.pool.store import BACKOFF_SECONDS, Store
from ascend_overlay.math_utils import round_up

_DEADLINE_SECONDS = 1.0


def alignment_of(groups: Sequence[CacheGroup]) -> int:
    """Return the token count at whose multiples a block of every group ends. Hits end there."""
    return math.lcm(*(group.block_size for group in groups))


def usable_positions(group: CacheGroup, positions: range, alignment: int) -> list[int]:
    """Return the positions that a hit can need. A short window needs only its last blocks."""
    size = group.block_size
    return [p for p in positions if p in group.needed(0, round_up((p + 1) * size, alignment))]


@dataclass
class Lookup:
    """One query for the blocks of tokens `start` to `stop`, which the lookup thread answers."""

    start: int
    stop: int
    deadline: float
    answered: threading.Event = field(default_factory=threading.Event)
    missing: dict[CacheGroup, set[int]] = field(default_factory=dict)  # positions, in any shard
    error: TransferFailure | None = None

    def longest_hit(self, start: int, alignment: int) -> int:
        """Return the end of the longest hit from `start` that every group can serve."""
        stop = self.stop
        for group, missing in self.missing.items():
            gaps = (p * group.block_size for p in missing if p >= start // group.block_size)
            if group.lookback is None:
                stop = min(stop, min(gaps, default=stop))
        limited = [(g, missing) for g, missing in self.missing.items() if g.lookback is not None]
        for end in range(stop // alignment * alignment, start, -alignment):
            if all(missing.isdisjoint(group.needed(start, end)) for group, missing in limited):
                return end
        return start


class LookupClient:
    """Asks the master which keys exist, in a thread."""

    def __init__(
        self, store: Store, formats: Sequence[ObjectFormat], alignment: int, clock: Clock
    ) -> None:
        self._clock = clock
        self._store, self._alignment = store, alignment
        self.use(formats)
        self._thread = ThreadPoolExecutor(1, "kv-pool-lookup")
        self._backoff_until = 0.0

    def use(self, formats: Sequence[ObjectFormat]) -> None:
        """Ask for the keys of these formats from now on."""
        self._formats = list({each.prefix: each for each in formats}.values())  # replicas share

    @property
    def is_backing_off(self) -> bool:
        return self._clock.now() < self._backoff_until

    def back_off(self) -> None:
        """Leave the pool alone for BACKOFF_SECONDS."""
        self._backoff_until = self._clock.now() + BACKOFF_SECONDS

    def begin(self, hashes: PrefixHashes, start: int, stop: int, lookahead: int = 0) -> Lookup:
        lookup, asked = Lookup(start, stop, self._clock.now() + _DEADLINE_SECONDS), []
        for each in self._formats:
            size = each.group.block_size
            positions = usable_positions(
                each.group, range(start // size, stop // size), self._alignment
            )
            for position in positions:
                block_hash = hashes.with_lookahead((position + 1) * size, lookahead * each.is_draft)
                asked.append((each.group, position, each.key(block_hash)))
        self._thread.submit(self._ask, lookup, asked)
        return lookup

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._store.close()

    def _ask(self, lookup: Lookup, asked: list[tuple[CacheGroup, int, str]]) -> None:
        try:
            found = self._store.has([key for *_, key in asked])
            for (group, position, _), is_there in zip(asked, found, strict=True):
                if not is_there:
                    lookup.missing.setdefault(group, set()).add(position)
        except Exception as error:
            lookup.error = failure_of(error)
        lookup.answered.set()
