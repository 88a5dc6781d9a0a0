"""Checks the sizes that the attention kernels accept."""

from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.refusals import Refusal


def check_heads(heads: int, kv_heads: int) -> None:
    if min(heads, kv_heads) < 1 or heads % kv_heads:
        raise Refusal(f"`num_kv_heads` ({kv_heads}) must divide `num_heads` ({heads})")


def check_head_size(head_size: int) -> None:
    _aligned("the head size", head_size)
    _at_most("the head size", head_size, CARD.chip.max_head_size)


def check_block(block_size: int, head_size: int) -> None:
    _aligned("the block size", block_size)
    if most := CARD.chip.max_block_elements:
        _at_most("block size times head size", block_size * head_size, most)


def check_decode_block(block_size: int, head_size: int) -> None:
    if head_size < 256:
        most = CARD.chip.max_decode_block_elements
        _at_most("block size times head size", block_size * head_size, most)


def check_fused_block(block_size: int, step: int = 16, most: int = 1024) -> None:
    """Check the block size of one of CANN's attention operators."""
    if block_size < 1 or block_size % step or block_size > most:
        raise Refusal(f"`block_size` must be a multiple of {step} up to {most}, not {block_size}")


def check_block_table(columns: int) -> None:
    """Reject a block table that is too wide. A card would overrun a buffer instead."""
    if most := CARD.chip.max_block_table_columns:
        _at_most("the number of columns of `block_table`", columns, most)


def splitfuse_tile_rows(head_size: int) -> int:
    """Return how many query tokens splitfuse takes at a time."""
    return min(128, 16384 // head_size // 16 * 16)


def check_splitfuse(
    requests: int, heads: int, head_size: int, block_size: int, cache_bytes: int
) -> None:
    chip = CARD.chip
    _at_most("the size of `key_cache` in bytes", cache_bytes, chip.splitfuse_max_cache_bytes)
    _at_most("the block size", block_size, chip.splitfuse_max_block_size)
    _at_most("the number of requests", requests, chip.splitfuse_max_requests)
    _at_most("`num_heads`", heads, chip.splitfuse_max_heads)
    _at_most("`num_heads` times head size", heads * head_size, chip.splitfuse_max_width)


def _aligned(what: str, size: int) -> None:
    if size < 1 or size % 16:
        raise Refusal(f"{what} must be a positive multiple of 16, not {size}")


def _at_most(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise Refusal(f"{what} must be at most {limit}, not {size}")
