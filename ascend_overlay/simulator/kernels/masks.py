"""Checks and reads attention masks. The 310P's are float16, and added to the scores.

A tiled mask is [1, columns / 16, rows, 16] in format NZ, with the entry of row r and column c at
[0, c // 16, r, c % 16].
"""

import functools
import math

import torch

from ascend_overlay.math_utils import cdiv, round_up
from ascend_overlay.simulator import memory
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.refusals import require

FIXED_SIDE = 2048


def read_per_token(mask: torch.Tensor, tokens: int, longest: int) -> torch.Tensor:
    """Check splitfuse v1's mask, which has a row for each query token, and return it tiled."""
    _record_size(mask)
    if mask.dim() == 2 and not memory.allocation_of(mask).nz:
        # ATB tiles a plain mask itself.
        plain = arguments.read("mask", mask, [tokens, "columns"])
        TALLY.converted(mask.nbytes)
        tiles = _tile(plain)
        columns = plain.shape[1]
    else:
        tiles = arguments.read_nz("mask", mask, [1, "columns/16", round_up(tokens, 16), 16])
        columns = tiles.shape[1] * 16
    require(columns >= longest, f"`mask` has {columns} columns, but a context has {longest} tokens")
    return tiles


def read_square(mask: torch.Tensor, longest: int) -> torch.Tensor:
    """Check and return flash attention's mask, of which every sequence uses the top left."""
    _record_size(mask)
    tiles = arguments.read_nz("mask", mask, [1, "side/16", "side", 16])
    side = tiles.shape[2]
    require(tiles.shape[1] * 16 == side, f"`mask` must be square, not {list(mask.shape)}")
    require(side >= longest, f"`mask` has a side of {side}, but a sequence has {longest} tokens")
    return tiles


def check_fixed_plain(mask: torch.Tensor) -> None:
    """Check splitfuse v2's mask: causal, of fixed size, and in format ND."""
    _record_size(mask)
    require(not memory.allocation_of(mask).nz, "`mask` must be in format ND")
    _require_causal(arguments.read("mask", mask, [FIXED_SIDE, FIXED_SIDE]), -10000.0)


def check_fixed_tiled(mask: torch.Tensor) -> None:
    """Check flash attention v3's mask: causal, of fixed size, and in format NZ."""
    _record_size(mask)
    _require_causal(
        arguments.read_nz("mask", mask, [1, FIXED_SIDE // 16, FIXED_SIDE, 16]), -math.inf
    )


def check_fixed_flags(mask: torch.Tensor | None) -> None:
    """Check the A2's mask: causal, of fixed size, and int8, with 1 for a hidden key."""
    arguments.require_on_device("atten_mask", mask)
    assert mask is not None
    _record_size(mask)
    flags = arguments.read("atten_mask", mask, [FIXED_SIDE, FIXED_SIDE], torch.int8)
    require(
        torch.equal(flags.contiguous().view(torch.int64), _fixed_flags().view(torch.int64)),
        "`atten_mask` must hold 1 above the diagonal and 0 elsewhere",
    )


def rows_of(tiles: torch.Tensor, first: int, count: int, columns: int) -> torch.Tensor:
    """Return part of a tiled mask, as float32 [count, columns]."""
    part = tiles[0, : cdiv(columns, 16), first : first + count].transpose(0, 1)
    plain = part.to(torch.float32, memory_format=torch.contiguous_format)
    return plain.flatten(1)[:, :columns]


def causal_rows(first: int, count: int) -> torch.Tensor:
    """Return the causal mask of `count` tokens from position `first`, up to the last of them."""
    rows = torch.zeros(count, first + count, dtype=torch.float32)
    rows[:, first:] = torch.full((count, count), -math.inf, dtype=torch.float32).triu_(1)
    return rows


def splitfuse_v2_rows(
    cached: int, context: int, tile_rows: int, block_size: int, first: int, count: int
) -> torch.Tensor:
    """Return the mask that splitfuse v2 applies to `count` query tokens, from the `first`.

    Beyond FIXED_SIDE tokens of context it is not causal. For each block of keys, the kernel reads
    the fixed mask from the row `the tile's first position - the block's first position`, and from
    row 0 if that is negative, as it is where a query tile crosses into the block. Pieces of 8 rows
    by 16 keys that lie wholly on one side of the diagonal are still right, as it reads no mask for
    them. The source is ATB's paged_attention_decoder_mask.cce.
    """
    if context <= FIXED_SIDE:
        return causal_rows(cached + first, count)
    columns = min(cached + first + count + 32, context)
    row = torch.arange(first, first + count)[:, None] % tile_rows
    keys = torch.arange(cached + first, columns)
    key = keys % block_size
    offset = torch.arange(cached + first, cached + first + count)[:, None] - row - (keys - key)
    piece_row = offset + row - row % 8
    piece_key = key - key % 16
    by_mask = (piece_key + 15 > piece_row) & (key > offset.clamp(min=0) + row)
    rows = torch.zeros(count, columns, dtype=torch.float32)
    rows[:, cached + first :].masked_fill_((piece_key > piece_row + 7) | by_mask, -math.inf)
    return rows


def _record_size(mask: torch.Tensor) -> None:
    arguments.require_on_device("mask", mask)
    TALLY.largest_mask = max(TALLY.largest_mask, mask.nbytes)


def _tile(plain: torch.Tensor) -> torch.Tensor:
    padded = torch.nn.functional.pad(plain, (0, -plain.shape[1] % 16))
    return padded.unflatten(1, (-1, 16)).transpose(0, 1)[None]


@functools.cache
def _fixed_mask(hidden: float, tiled: bool) -> torch.Tensor:
    plain = torch.full((FIXED_SIDE, FIXED_SIDE), hidden, dtype=torch.float16).triu_(1)
    return _tile(plain).contiguous() if tiled else plain


@functools.cache
def _fixed_flags() -> torch.Tensor:
    return torch.ones(FIXED_SIDE, FIXED_SIDE, dtype=torch.int8).triu_(1)


def _require_causal(mask: torch.Tensor, hidden: float) -> None:
    expected = _fixed_mask(hidden, tiled=mask.dim() == 4)
    # Comparing words is several times faster, but would reject a mask that holds -0.0.
    same_bits = (
        mask.is_contiguous()
        and mask.storage_offset() == 0
        and torch.equal(mask.view(torch.int64), expected.view(torch.int64))
    )
    require(
        same_bits or torch.equal(mask, expected),
        f"`mask` must hold {hidden:g} above the diagonal and 0 elsewhere",
    )
