"""The scheduler's counting of blocks, with the overlay on, on vLLM's own managers."""

import random

import pytest

from ascend_overlay.patches.cache_probing import (
    BLOCK_SIZE,
    attention_group,
    cache_manager,
    recurrent_group,
    request,
)
from tests.support.processes import child, overlay_on

pytestmark = pytest.mark.serving


@pytest.fixture(scope="module")
def patched():
    with child(overlay_on()) as call:
        yield call


def _hit_on_repeating(groups):
    manager, first = cache_manager(groups()), request("first", 100)
    assert manager.allocate_slots(first, 100) is not None
    manager.free(first)
    return manager.get_computed_blocks(request("second", 100))[1]


def _uncacheable():
    return [attention_group(str(window), window, bounded_replay=True) for window in (64, 128)]


def _one_cacheable():
    return [*_uncacheable(), attention_group("full")]


def test_with_no_cacheable_group_requests_are_served_without_hits(patched):
    assert patched(_hit_on_repeating, _uncacheable) == 0
    assert patched(_hit_on_repeating, _one_cacheable) > 0


def _fewest_blocks_to_admit(hit, tokens):
    def admits(free):
        manager = cache_manager([attention_group("a", 64)], free, enable_caching=False)
        options = {"num_external_computed_tokens": hit, "full_sequence_must_fit": True}
        return manager.allocate_slots(request("r", tokens), 16, **options) is not None

    return next(filter(admits, range(1, 200)))


@pytest.mark.parametrize(
    ("hit", "tokens", "blocks"),
    [(0, 2048, 9), (64, 2048, 9), (1024, 2048, 9), (1024, 1056, 6), (0, 48, 3)],
)
def test_a_window_is_admitted_with_room_for_it_and_the_tokens_in_flight(
    patched, hit, tokens, blocks
):
    assert patched(_fewest_blocks_to_admit, hit, tokens) == blocks


def _taken_and_fewest_to_admit(loaded, new):
    def taken(free):
        manager = cache_manager([attention_group("a"), recurrent_group("m")], free)
        options = {"num_external_computed_tokens": loaded, "delay_cache_blocks": True}
        admitted = manager.allocate_slots(request("r", 400), new, **options) is not None
        return admitted and free - manager.block_pool.get_num_free_blocks()

    return taken(64), next(filter(taken, range(1, 64)))


def test_a_loaded_state_is_counted_exactly(patched):
    assert patched(_taken_and_fewest_to_admit, 64, 16) == (7, 7)
    draw = random.Random(0).randrange
    for _ in range(40):
        loaded, new = draw(1, 200), draw(0, 3) * draw(1, 40)
        taken, fewest = patched(_taken_and_fewest_to_admit, loaded, new)
        assert taken == fewest, (loaded, new)


def _hit_beside_a_compressed_cache(tokens_per_state):
    from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
    from vllm.v1.kv_cache_interface import KVCacheConfig

    from ascend_overlay.patches.probing import tiny_config

    page = {"block_size": tokens_per_state, "tokens_per_state": tokens_per_state}
    groups = [attention_group("full"), attention_group("c", 64, page, bounded_replay=True)]
    alignment, hashed = resolve_kv_cache_block_sizes(KVCacheConfig(64, [], groups), tiny_config())
    assert hashed == BLOCK_SIZE
    manager, first = cache_manager(groups, scheduler_block_size=alignment), request("first", 250)
    manager.allocate_slots(first, 250)
    manager.free(first)
    return manager.get_computed_blocks(request("second", 250))[1]


def test_vllm_itself_aligns_hits_to_a_compressed_cache_that_it_cannot_reuse(patched):
    """Which is why no patch does."""
    assert patched(_hit_beside_a_compressed_cache, 64) == 192
