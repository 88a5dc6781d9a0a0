"""Computes softmax attention for one request, in bounded host memory."""

from collections.abc import Callable

import torch
from torch.nn.functional import scaled_dot_product_attention

from ascend_overlay.simulator import traffic
from ascend_overlay.simulator.arithmetic import saturate
from ascend_overlay.simulator.kernels import masks
from ascend_overlay.simulator.shapes_only import turns

# Query tokens are taken in chunks, so that a chunk's float32 mask stays near 64 MiB.
_BAND_ELEMENTS = 2**24


def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return the attention of `query` over `keys` and `values`.

    `query` and the result are [tokens, heads, D]; keys and values [kv_heads, context, D].
    """
    traffic.computes(
        2 * query.shape[:2].numel() * keys.shape[1] * (keys.shape[2] + values.shape[2])
    )
    by_head = query.float().transpose(0, 1)
    result = scaled_dot_product_attention(
        by_head[None], keys[None], values[None], attn_mask=mask, scale=scale, enable_gqa=True
    )
    return saturate(result[0].transpose(0, 1))


def attend_masked(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scale: float,
    mask_rows: Callable[[int, int], torch.Tensor],
    out: torch.Tensor,
) -> None:
    """Write masked attention into `out`, a chunk of query tokens at a time.

    `mask_rows(first, count)` gives the mask of those tokens. Keys past its columns are hidden.
    """
    band = max(_BAND_ELEMENTS // keys.shape[1], 1)
    for first in turns(range(0, len(query), band)):
        rows = slice(first, first + band)
        mask = mask_rows(first, len(query[rows]))
        seen = mask.shape[1]
        out[rows] = attend(query[rows], keys[:, :seen], values[:, :seen], scale, mask)


def mask_source(
    tiles: torch.Tensor | None, first_row: int, tokens: int, context: int
) -> Callable[[int, int], torch.Tensor]:
    """Return the `mask_rows` function of one request, for `attend_masked`.

    It reads the caller's tiled mask. With none, it is causal, and the query ends the context.
    """
    if tiles is None:
        return lambda first, count: masks.causal_rows(context - tokens + first, count)
    return lambda first, count: masks.rows_of(tiles, first_row + first, count, context)
