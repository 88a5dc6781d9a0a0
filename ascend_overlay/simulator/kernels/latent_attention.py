"""Implements the A2's operators for DeepSeek: dense MLA, sparse MLA and the indexer."""

from collections.abc import Iterator, Sequence

import torch

from ascend_overlay.simulator import memory
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.kernels.cache import blocks_in_use
from ascend_overlay.simulator.refusals import require

RANK = 512
ROPE = 64
HEAD_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
_BLOCK_SIZES = (16, 128)
_INDEXER_HEAD_SIZE = 128
_MAX_SELECTED = 2048
_CAUSAL = 3


def decode(
    queries: tuple[torch.Tensor, torch.Tensor],
    caches: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    block_table: torch.Tensor,
    block_size: int,
    lengths: list[int],
    heads: int,
    scale: float,
) -> torch.Tensor:
    """Run MLA's decode step for the fused operator. `caches` holds key, key_rope and value."""
    require(heads in HEAD_COUNTS, f"`num_heads` must be one of {HEAD_COUNTS}, not {heads}")
    require(block_size in _BLOCK_SIZES, f"`block_size` must be one of {_BLOCK_SIZES}")
    query = _joined_query(*queries, [len(lengths), 1, heads])
    tensors = _latent_caches(*caches, [block_size], queries[0].dtype)
    table = arguments.read("block_table", block_table, [len(lengths), "blocks"], torch.int32)
    rows = [
        _attend_latents(token[0], [_context(cache, row, length) for cache in tensors], scale)
        for token, row, length in zip(query, table, lengths, strict=True)
    ]
    return memory.adopt(torch.stack(rows)[:, None].to(queries[0].dtype))


@kernel("a2", misreads="query")
def npu_sparse_flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    sparse_indices: torch.Tensor,
    scale_value: float,
    *,
    block_table: torch.Tensor,
    actual_seq_lengths_query: torch.Tensor,
    actual_seq_lengths_kv: torch.Tensor,
    query_rope: torch.Tensor,
    key_rope: torch.Tensor,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = _CAUSAL,
    attention_mode: int = 0,
) -> tuple[torch.Tensor, ...]:
    """Attend causally over the cached latents that `sparse_indices` selects for each token."""
    _require_paged_and_causal(layout_query, layout_kv, sparse_mode)
    require(attention_mode == 2, "only `attention_mode` 2, over latents, is simulated")
    require(query.shape[1] in HEAD_COUNTS, f"the number of heads must be one of {HEAD_COUNTS}")
    queries = _joined_query(query, query_rope, [len(query), query.shape[1]])
    tensors = _latent_caches(key, key_rope, value, ["block size", 1], query.dtype)
    chosen = arguments.output("sparse_indices", sparse_indices, [len(query), 1, "k"], torch.int32)
    out = torch.empty(query.shape, dtype=query.dtype)
    lengths = actual_seq_lengths_query, actual_seq_lengths_kv
    for tokens, row, length in _requests(len(query), block_table, *lengths):
        context = [_context(cache, row, length) for cache in tensors]
        for position, token in enumerate(tokens, length - len(tokens)):
            count = int((chosen[token] >= 0).sum())
            seen = chosen[token, 0, :count]
            require(count and seen.min() >= 0, "`sparse_indices` must have its valid entries first")
            seen = seen[seen <= position]
            out[token] = _attend_latents(queries[token], [x[seen] for x in context], scale_value)
    softmax_max = memory.adopt(torch.empty(0, dtype=torch.float32))
    softmax_sum = memory.adopt(torch.empty(0, dtype=torch.float32))
    return memory.adopt(out), softmax_max, softmax_sum


@kernel("a2", misreads="query")
def npu_lightning_indexer(
    query: torch.Tensor,
    key: torch.Tensor,
    weights: torch.Tensor,
    *,
    actual_seq_lengths_query: torch.Tensor,
    actual_seq_lengths_key: torch.Tensor,
    block_table: torch.Tensor,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = _MAX_SELECTED,
    sparse_mode: int = _CAUSAL,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the `sparse_count` best-scoring positions for each token, padded with -1."""
    _require_paged_and_causal(layout_query, layout_key, sparse_mode)
    require(0 < sparse_count <= _MAX_SELECTED, f"`sparse_count` must be 1 to {_MAX_SELECTED}")
    dtype = arguments.read_half("query", query, query.shape).dtype
    queries = arguments.output("query", query, ["tokens", "heads", _INDEXER_HEAD_SIZE], dtype)
    head_weights = arguments.output("weights", weights, query.shape[:2], dtype)
    cache = arguments.output("key", key, ["blocks", "block size", 1, _INDEXER_HEAD_SIZE], dtype)
    out = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    for tokens, row, length in _requests(len(query), block_table, *lengths):
        keys = _context(cache, row, length)
        for seen, token in enumerate(tokens, length - len(tokens) + 1):
            scores = (keys[:seen] @ queries[token].float().T).relu() @ head_weights[token].float()
            best = scores.argsort(descending=True)[:sparse_count]
            out[token, 0, : len(best)] = best
    return memory.adopt(out), memory.adopt(torch.empty(0, dtype=dtype))


def _require_paged_and_causal(query_layout: str, key_layout: str, mode: int) -> None:
    known = (query_layout, key_layout, mode) == ("TND", "PA_BSND", _CAUSAL)
    require(known, "only layouts 'TND' and 'PA_BSND', with `sparse_mode` 3, are simulated")


def _requests(
    tokens: int, block_table: torch.Tensor, query_ends: torch.Tensor, key_lengths: torch.Tensor
) -> Iterator[tuple[range, torch.Tensor, int]]:
    """Return each request's query tokens, block table row and context length.

    These operators take their lengths on the device.
    """
    table = arguments.read("block_table", block_table, ["requests", "blocks"], torch.int32)
    ends = arguments.read(
        "actual_seq_lengths_query", query_ends, [len(table)], torch.int32
    ).tolist()
    lengths = arguments.read("the keys' lengths", key_lengths, [len(table)], torch.int32).tolist()
    require(ends[-1] == tokens, f"the queries' lengths must be cumulative, and end at {tokens}")
    return zip(map(range, [0, *ends], ends), table, lengths, strict=True)


def _joined_query(query: torch.Tensor, rope: torch.Tensor, leading: list[int]) -> torch.Tensor:
    dtype = arguments.read_half("query", query, query.shape).dtype
    latent = arguments.output("query", query, [*leading, RANK], dtype)
    rotated = arguments.output("query_rope", rope, [*leading, ROPE], dtype)
    return torch.cat((latent, rotated), -1).float()


def _latent_caches(
    key: torch.Tensor,
    rope: torch.Tensor,
    value: torch.Tensor,
    block: arguments.Shape,
    dtype: torch.dtype,
) -> list[torch.Tensor]:
    return [
        arguments.output(name, tensor, ["blocks", *block, size], dtype)
        for name, tensor, size in (
            ("key", key, RANK),
            ("key_rope", rope, ROPE),
            ("value", value, RANK),
        )
    ]


def _context(cache: torch.Tensor, table_row: torch.Tensor, length: int) -> torch.Tensor:
    blocks = blocks_in_use(table_row, length, *cache.shape[:2])
    return cache[blocks].reshape(-1, cache.shape[-1])[:length].float()


def _attend_latents(
    query: torch.Tensor, context: Sequence[torch.Tensor], scale: float
) -> torch.Tensor:
    latent, rotated, value = context
    return (scale * query @ torch.cat((latent, rotated), -1).T).softmax(-1) @ value
