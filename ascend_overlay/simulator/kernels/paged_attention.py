"""Implements attention over the paged cache, which must already hold the query tokens' K and V."""

from functools import partial

import torch

from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.chips import LONG_QUERIES
from ascend_overlay.simulator.kernel_registry import host_function, kernel
from ascend_overlay.simulator.kernels import arguments, limits, masks
from ascend_overlay.simulator.kernels import workspace as workspaces
from ascend_overlay.simulator.kernels.attend import attend, attend_masked, mask_source
from ascend_overlay.simulator.kernels.cache import Cache
from ascend_overlay.simulator.refusals import Refusal, require


class _Batch:
    """Checks and holds the arguments that the three kernels share."""

    def __init__(
        self,
        query: torch.Tensor,
        caches: tuple[torch.Tensor, torch.Tensor],
        block_table: torch.Tensor,
        context_lens: torch.Tensor,
        heads: int,
        kv_heads: int,
        out: torch.Tensor,
    ) -> None:
        limits.check_heads(heads, kv_heads)
        self.query = arguments.read_half("query", query, ["tokens", heads, "head size"])
        self.out = arguments.output("out", out, query.shape, query.dtype)
        self.cache = Cache(*caches, kv_heads, query.shape[2], query.dtype)
        self.table = arguments.read("block_table", block_table, ["requests", "blocks"], torch.int32)
        limits.check_block_table(self.table.shape[1])
        if CARD.chip.context_lens_on_device:
            context_lens = arguments.read("context_lens", context_lens, ["requests"], torch.int32)
        self.contexts = arguments.host_lengths("context_lens", context_lens, len(self.table))

    def decode(self, scale: float) -> None:
        tokens = len(self.query)
        requests = len(self.contexts)
        require(tokens == requests, f"`query` has {tokens} tokens for {requests} requests")
        for request, context in enumerate(self.contexts):
            row = slice(request, request + 1)
            keys, values = self.cache.context(self.table[request], context)
            self.out[row] = attend(self.query[row], keys, values, scale)

    def splitfuse_lengths(self, seq_len: torch.Tensor) -> list[int]:
        """Check splitfuse's limits, and return each request's query length."""
        tokens, heads, head_size = self.query.shape
        lengths = arguments.query_lengths(seq_len, tokens)
        requests = len(self.contexts)
        require(len(lengths) == requests, f"`seq_len` must have {requests} entries, one a request")
        cache = self.cache
        limits.check_splitfuse(requests, heads, head_size, cache.block_size, cache.keys.nbytes)
        for length, context in zip(lengths, self.contexts, strict=True):
            if context < length:
                raise Refusal(f"`context_lens` includes the query, but {context} is below {length}")
        return lengths

    def splitfuse(
        self, name: str, lengths: list[int], tiles: torch.Tensor | None, scale: float
    ) -> None:
        """Attend under the caller's mask or, with none, as splitfuse v2 does."""
        first = 0
        tile_rows = limits.splitfuse_tile_rows(self.cache.head_size)
        for table_row, length, context in zip(self.table, lengths, self.contexts, strict=True):
            rows = slice(first, first + length)
            keys, values = self.cache.context(table_row, context)
            mask_rows = mask_source(tiles, first, length, context)
            if tiles is None:
                sizes = context - length, context, tile_rows, self.cache.block_size
                mask_rows = partial(masks.splitfuse_v2_rows, *sizes)
            attend_masked(self.query[rows], keys, values, scale, mask_rows, self.out[rows])
            first += length
        # One query that is longer than a tile sends the whole call down another code path.
        if max(lengths) > tile_rows and name + LONG_QUERIES in CARD.settings.wrong_ops:
            self.out[-1, -1, -16:] = 0


@kernel("310p", "a2", misreads="query")
def _npu_paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: torch.Tensor,
    context_lens: torch.Tensor,
    out: torch.Tensor,
    *,
    workspace: torch.Tensor | None = None,
) -> None:
    """Run a decode step: one token a request, which sees its whole context."""
    caches = key_cache, value_cache
    batch = _Batch(query, caches, block_table, context_lens, num_heads, num_kv_heads, out)
    limits.check_decode_block(batch.cache.block_size, batch.cache.head_size)
    workspaces.check(workspace, query, _pieces(batch.contexts))
    batch.decode(scale_value)


@host_function("a2")
def _npu_paged_attention_get_workspace(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: torch.Tensor,
    context_lens: torch.Tensor,
    out: torch.Tensor,
) -> torch.Tensor:
    """Return the workspace of such a call, which longer contexts may outgrow."""
    contexts = arguments.host_lengths("context_lens", context_lens, len(query))
    return workspaces.allocate(query, _pieces(contexts))


def _pieces(contexts: list[int]) -> int:
    return max(contexts).bit_length()


@kernel("310p", misreads="query")
def _npu_paged_attention_splitfuse(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    context_lens: torch.Tensor,
    mask: torch.Tensor,
    seq_len: torch.Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    out: torch.Tensor,
) -> None:
    """Run a chunked prefill or a mixed batch under `mask`, which alone makes it causal."""
    caches = key_cache, value_cache
    batch = _Batch(query, caches, block_table, context_lens, num_heads, num_kv_heads, out)
    lengths = batch.splitfuse_lengths(seq_len)
    tiles = masks.read_per_token(mask, len(query), max(batch.contexts))
    batch.splitfuse("_npu_paged_attention_splitfuse", lengths, tiles, scale_value)


@kernel("310p", misreads="query")
def _npu_paged_attention_splitfuse_v2(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_table: torch.Tensor,
    context_lens: torch.Tensor,
    mask: torch.Tensor,
    seq_len: torch.Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    *,
    mask_type: int = 5,
    out: torch.Tensor,
) -> None:
    """Run a chunked prefill or a mixed batch with a mask of fixed size.

    It is causal only as far as `masks.splitfuse_v2_rows` says.
    """
    require(mask_type == 5, f"`mask_type` must be 5, not {mask_type}")
    caches = key_cache, value_cache
    batch = _Batch(query, caches, block_table, context_lens, num_heads, num_kv_heads, out)
    lengths = batch.splitfuse_lengths(seq_len)
    masks.check_fixed_plain(mask)
    batch.splitfuse("_npu_paged_attention_splitfuse_v2", lengths, None, scale_value)
