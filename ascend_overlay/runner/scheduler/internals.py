"""Takes blocks that hold wrong values out of use, in the scheduler."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

_UNZEROED: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()  # for each scheduler


def blocks_of(scheduler: Any, request_id: str) -> set[int]:
    tables = scheduler.kv_cache_manager.get_block_ids(request_id)
    return {block for table in tables for block in table} - {0}


def invalidate_blocks(scheduler: Any, ids: Iterable[int]) -> None:
    if invalid := set(ids):  # an encoder has no blocks
        scheduler.kv_cache_manager.evict_blocks(invalid)
        _UNZEROED.setdefault(scheduler, set()).update(invalid)


def zero_released_blocks(scheduler: Any) -> None:
    """A kernel that loads whole blocks would pass a NaN on to their next owner, masked or not.

    Only once nobody holds them: a transfer would take the zeros for good values.
    """
    if not (unzeroed := _UNZEROED.get(scheduler)):
        return
    manager = scheduler.kv_cache_manager
    if released := {n for n in unzeroed if not manager.block_pool.blocks[n].ref_cnt}:
        unzeroed -= released
        manager.evict_blocks(released)  # another request may have had them meanwhile
        manager.coordinator.single_type_managers[0].new_block_ids += released
        scheduler.needs_kv_cache_zeroing = True  # it only lets the list through
