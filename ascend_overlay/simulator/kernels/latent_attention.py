"""Implements the A2's operators for DeepSeek: dense and sparse MLA, its pieces, and the indexer."""

from collections.abc import Iterator, Sequence

import torch

from ascend_overlay.simulator import memory, traffic
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments, limits
from ascend_overlay.simulator.kernels.cache import blocks_in_use
from ascend_overlay.simulator.refusals import require
from ascend_overlay.simulator.shapes_only import turns

RANK = 512
ROPE = 64
HEAD_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
_INDEXER_HEAD_SIZE = 128
_MAX_SELECTED = 2048
_CAUSAL = 3
_MAX_TOKEN_BYTES = 148 * 1024
_MAX_PIECES = 16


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
    limits.check_fused_block(block_size)
    query = _joined_query(*queries, [len(lengths), 1, heads])
    tensors = _latent_caches(*caches, [block_size], queries[0].dtype)
    table = arguments.read("block_table", block_table, [len(lengths), "blocks"], torch.int32)
    rows = [
        _attend_latents(token[0], _contexts(tensors, row, length), scale)
        for token, row, length in zip(query, table, lengths, strict=True)
    ]
    return memory.adopt(torch.stack(rows)[:, None].to(queries[0].dtype))


def int8_decode(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    query_rope: torch.Tensor,
    key_rope: torch.Tensor,
    actual_seq_kvlen: Sequence[int],
    block_table: torch.Tensor,
    dequant_scale_query: torch.Tensor,
    dequant_scale_key: torch.Tensor,
    dequant_scale_value: torch.Tensor,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    input_layout: str = "BSH",
    block_size: int = 0,
    query_quant_mode: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run MLA's decode step with query and latents in int8, over a cache of 32-byte tiles.

    The scales of query and key multiply the whole score, the rotated parts' share included.
    """
    given = input_layout, num_key_value_heads, query_quant_mode
    require(given == ("BSND", 1, 3), "only 'BSND', one KV head and mode 3 are simulated")
    require(num_query_heads in HEAD_COUNTS, f"`num_query_heads` must be one of {HEAD_COUNTS}")
    limits.check_fused_block(block_size)
    require(all(type(n) is int for n in actual_seq_kvlen), "`actual_seq_kvlen` must hold integers")
    leading, half = [len(actual_seq_kvlen), 1, num_query_heads], torch.bfloat16
    latent = arguments.output("query", query, [*leading, RANK], torch.int8)
    rotated = arguments.output("query_rope", query_rope, [*leading, ROPE], half)
    steps = arguments.output("dequant_scale_query", dequant_scale_query, leading, torch.float32)
    key_step = arguments.output("dequant_scale_key", dequant_scale_key, [1], torch.float32)
    value_step = arguments.output("dequant_scale_value", dequant_scale_value, [1], torch.float32)
    tensors = [
        arguments.output(name, x, ["blocks", 1, size // width, block_size, width], dtype)[:, 0]
        for name, x, size, width, dtype in (
            ("key", key, RANK, 32, torch.int8),
            ("key_rope", key_rope, ROPE, 16, half),
            ("value", value, RANK, 32, torch.int8),
        )
    ]
    caches = [x.transpose(1, 2) for x in tensors]
    table = arguments.read("block_table", block_table, [leading[0], "blocks"], torch.int32)
    queries = torch.cat((latent.float(), rotated.float()), -1) * steps[..., None] * key_step
    rows = [
        _attend_latents(token[0], _contexts(caches, row, length), softmax_scale) * value_step
        for token, row, length in zip(queries, table, actual_seq_kvlen, strict=True)
    ]
    softmax_lse = torch.empty(0, dtype=torch.float32)
    return memory.adopt(torch.stack(rows)[:, None].to(half)), memory.adopt(softmax_lse)


@kernel("a2", misreads="seq_lens")
def npu_gather_pa_kv_cache(
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_tables: torch.Tensor,
    seq_lens: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
) -> None:
    """Copy each request's cached tokens to `key` and `value`, end to end."""
    table = arguments.read("block_tables", block_tables, ["requests", "blocks"], torch.int32)
    lengths = arguments.output("seq_lens", seq_lens, [len(table)], torch.int32).tolist()
    dtype = (
        torch.int8 if key.dtype is torch.int8 else arguments.read_half("key", key, key.shape).dtype
    )
    for name, cache, out in ("key", key_cache, key), ("value", value_cache, value):
        blocks = arguments.output(f"{name}_cache", cache, ["blocks", "size", "heads", "D"], dtype)
        rows = arguments.output(name, out, [sum(lengths), *cache.shape[2:]], dtype)
        require(rows[0].nbytes <= _MAX_TOKEN_BYTES, f"a token may have {_MAX_TOKEN_BYTES} bytes")
        traffic.writes(rows)
        for target, row, length in zip(rows.split(lengths), table, lengths, strict=True):
            target.copy_(_context(blocks, row, length).view_as(target))


@kernel("a2", misreads="local_out")
def npu_attention_update(
    lse: list[torch.Tensor], local_out: list[torch.Tensor], update_type: int
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Merge attention over several pieces of a context. Type 1 gives the log-sum-exp too."""
    require(update_type in (0, 1), "`update_type` must be 0 or 1")
    require(1 <= len(lse) == len(local_out) <= _MAX_PIECES, "the lists must both hold 1 to 16")
    first = local_out[0]
    outs = torch.stack(
        [arguments.read("local_out", x, first.shape, first.dtype) for x in local_out]
    )
    is_valid = first.dim() == 2 and first.shape[1] % 8 == 0 and first.shape[1] <= RANK
    require(is_valid, "`local_out` must hold [rows, D], with D a multiple of 8 up to 512")
    sums = torch.stack([arguments.read("lse", x, [len(first)], torch.float32) for x in lse])
    merged = (outs * sums.softmax(0)[..., None]).sum(0).to(first.dtype)
    return memory.adopt(merged), memory.adopt(sums.logsumexp(0)) if update_type else None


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
        for position, token in turns([*enumerate(tokens, length - len(tokens))]):
            count = int((chosen[token] >= 0).sum())
            seen = chosen[token, 0, :count]
            require(count and seen.min() >= 0, "`sparse_indices` must have its valid entries first")
            context = _contexts(tensors, row, length, seen[seen <= position])
            out[token] = _attend_latents(queries[token], context, scale_value)
    softmax_max = memory.adopt(torch.empty(0, dtype=torch.float32))
    softmax_sum = memory.adopt(torch.empty(0, dtype=torch.float32))
    return memory.adopt(out), softmax_max, softmax_sum


@kernel("a2", misreads="weights")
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
        for seen, token in turns([*enumerate(tokens, length - len(tokens) + 1)]):
            scores = (keys[:seen] @ queries[token].float().T).relu() @ head_weights[token].float()
            traffic.computes(2 * seen * queries[token].numel())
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


def _context(
    cache: torch.Tensor, table_row: torch.Tensor, length: int, positions: torch.Tensor | None = None
) -> torch.Tensor:
    """Return a request's rows, or those at `positions`, from a cache of [blocks, tokens, ...]."""
    size = cache.shape[1]
    limits.check_fused_block(size)
    blocks = blocks_in_use(table_row, length, len(cache), size).long()
    positions = torch.arange(length) if positions is None else positions.long()
    where = blocks[positions // size], positions % size
    traffic.reads(cache, *where)
    return cache[where].flatten(1).float()


def _contexts(
    caches: Sequence[torch.Tensor],
    table_row: torch.Tensor,
    length: int,
    positions: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """Return rows of key, key_rope and value. A value that is the key is read only once."""
    key, rope, value = caches
    rows = [_context(cache, table_row, length, positions) for cache in (key, rope)]
    is_key = value.data_ptr() == key.data_ptr()
    return [*rows, rows[0] if is_key else _context(value, table_row, length, positions)]


def _attend_latents(
    query: torch.Tensor, context: Sequence[torch.Tensor], scale: float
) -> torch.Tensor:
    latent, rotated, value = context
    traffic.computes(2 * len(query) * sum(x.numel() for x in context))
    return (scale * query @ torch.cat((latent, rotated), -1).T).softmax(-1) @ value
