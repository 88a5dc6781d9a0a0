"""Implements CANN's fused attention on the A2, for packed tokens (layout TND) and by request."""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch

from ascend_overlay.simulator import memory, traffic
from ascend_overlay.simulator.kernel_registry import host_function, kernel
from ascend_overlay.simulator.kernels import arguments, latent_attention, limits, masks, workspace
from ascend_overlay.simulator.kernels.attend import attend, attend_masked
from ascend_overlay.simulator.kernels.cache import Cache
from ascend_overlay.simulator.refusals import Refusal, require

_HEAD_SIZES = (128, 192)
_SINK_HEAD_SIZES = (64, 128)
_MAX_BSND_BLOCK_SIZE = 512
_MAX_REQUESTS = 4096
_MAX_DECODE_CONTEXT = 262144
_MAX_GROUP = 64  # of query heads for one KV head
_UNBOUNDED = 2**31 - 1
_NO_MASK, _CAUSAL, _BAND = 0, 3, 4

Context = tuple[torch.Tensor, torch.Tensor]


@kernel("a2", misreads="query")
def npu_fused_infer_attention_score(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    atten_mask: torch.Tensor | None = None,
    actual_seq_lengths: Sequence[int] | None = None,
    actual_seq_lengths_kv: Sequence[int] | None = None,
    key_antiquant_scale: torch.Tensor | None = None,
    key_antiquant_offset: torch.Tensor | None = None,
    value_antiquant_scale: torch.Tensor | None = None,
    value_antiquant_offset: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    query_rope: torch.Tensor | None = None,
    key_rope: torch.Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _UNBOUNDED,
    next_tokens: int = _UNBOUNDED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = _NO_MASK,
    block_size: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return attention over packed or paged keys and values, and its log-sum-exp if asked for.

    With `query_rope` it is MLA's decode step.
    """
    softmax_lse = memory.adopt(torch.empty(0, dtype=torch.float32))
    totals = _read_lengths("actual_seq_lengths_kv", actual_seq_lengths_kv)
    ranges = [
        (key_antiquant_scale, key_antiquant_offset),
        (value_antiquant_scale, value_antiquant_offset),
    ]
    if input_layout == "BSND" and query_rope is None and key_rope is None:
        if block_table is None:
            raise Refusal("'BSND' is simulated only with a `block_table`")
        shape: arguments.Shape = [len(totals), "tokens", num_heads, "head size"]
        queries = arguments.read_half("query", query, shape)
        kv_heads = num_key_value_heads or num_heads
        limits.check_heads(num_heads, kv_heads)
        require(num_heads <= _MAX_GROUP * kv_heads, f"at most {_MAX_GROUP} heads share a KV head")
        is_decode, is_int8 = query.shape[1] == 1, key.dtype is torch.int8
        step = 16 * (1 + is_int8) if is_decode else 128
        limits.check_fused_block(block_size, step, _MAX_BSND_BLOCK_SIZE)
        contexts = _paged_contexts(
            queries[0], key, value, kv_heads, totals, block_table, block_size
        )
        contexts = _dequantized(contexts, ranges, key, query)
        if softmax_lse_flag:
            is_plain = is_decode and atten_mask is None
            require(is_plain, "a log-sum-exp is simulated for 'TND', and for decodes with no mask")
            contexts = iter(listed := list(contexts))
            sums = [
                _log_sum_exp(query, keys, scale, keys.new_zeros(1, keys.shape[1]))
                for query, (keys, _) in zip(queries, listed, strict=True)
            ]
            softmax_lse = memory.adopt(torch.cat(sums)[..., None])
        if not is_decode:
            require(not is_int8, "an int8 cache is only for one token a request")
            require(actual_seq_lengths is None, "`actual_seq_lengths` is simulated only for 'TND'")
            band = _window(sparse_mode, atten_mask, pre_tokens, next_tokens)
            lengths = [query.shape[1]] * len(query)
            out, _ = _attend_packed(queries.flatten(0, 1), lengths, contexts, band, scale)
            return memory.adopt(out.view(query.shape)), softmax_lse
        require(max(totals) <= _MAX_DECODE_CONTEXT, f"a context is above {_MAX_DECODE_CONTEXT}")
        columns = block_table.shape[1] * block_size
        return _decode(queries, contexts, atten_mask, columns, scale), softmax_lse

    is_int8 = key.dtype is torch.int8 or any(x is not None for pair in ranges for x in pair)
    require(not is_int8, "an int8 cache is only for one token a request, not for 'TND' or MLA")
    if query_rope is not None or key_rope is not None:
        given = input_layout, num_key_value_heads, sparse_mode, atten_mask is None
        require(given == ("BSND", 1, _NO_MASK, True), "MLA takes 'BSND', one KV head and no mask")
        require(not softmax_lse_flag, "MLA over latents gives no log-sum-exp")
        if query_rope is None or key_rope is None or block_table is None:
            raise Refusal("`query_rope`, `key_rope` and `block_table` go together")
        latents = latent_attention.decode(
            queries=(query, query_rope),
            caches=(key, key_rope, value),
            block_table=block_table,
            block_size=block_size,
            lengths=totals,
            heads=num_heads,
            scale=scale,
        )
        return latents, softmax_lse

    require(input_layout == "TND", f"`input_layout` {input_layout!r} is not simulated")
    kv_heads = num_key_value_heads or num_heads
    limits.check_heads(num_heads, kv_heads)
    queries = arguments.read_half("query", query, ["tokens", num_heads, "head size"])
    size = query.shape[2]
    require(size in _HEAD_SIZES, f"the head size must be one of {_HEAD_SIZES}, not {size}")
    lengths = _lengths_from_cumulative("actual_seq_lengths", actual_seq_lengths, len(query))
    band = _window(sparse_mode, atten_mask, pre_tokens, next_tokens)

    require(len(totals) == len(lengths), "the two lists of lengths must be equally long")
    if block_table is None:
        contexts = _packed_contexts(query, key, value, kv_heads, totals)
    else:
        contexts = _paged_contexts(query, key, value, kv_heads, totals, block_table, block_size)

    value_size = value.shape[2] if block_table is None else size
    out, sums = _attend_packed(
        queries, lengths, contexts, band, scale, value_size, with_sums=softmax_lse_flag
    )
    return memory.adopt(out), memory.adopt(torch.cat(sums)) if sums else softmax_lse


workspace.add_out_overload(npu_fused_infer_attention_score)


@host_function("a2")
def _npu_fused_infer_attention_score_get_max_workspace(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **others: Any
) -> torch.Tensor:
    """Return a workspace that serves such a call at any lengths."""
    return workspace.allocate(query)


@kernel("a2", misreads="query")
def npu_fused_infer_attention_score_v2(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    actual_seq_kvlen: Sequence[int],
    block_table: torch.Tensor,
    query_rope: torch.Tensor | None = None,
    key_rope: torch.Tensor | None = None,
    atten_mask: torch.Tensor | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    dequant_scale_query: torch.Tensor | None = None,
    dequant_scale_key: torch.Tensor | None = None,
    dequant_scale_value: torch.Tensor | None = None,
    learnable_sink: torch.Tensor | None = None,
    num_query_heads: int = 1,
    num_key_value_heads: int = 0,
    softmax_scale: float = 1.0,
    pre_tokens: int = _UNBOUNDED,
    next_tokens: int = _UNBOUNDED,
    input_layout: str = "BSH",
    sparse_mode: int = _NO_MASK,
    block_size: int = 0,
    query_quant_mode: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return paged attention with sinks or, with none, MLA's decode step in int8.

    A sink is one more score in each softmax of its head, and has no value.
    """
    of_mla: dict[str, Any] = {
        "query_rope": query_rope,
        "key_rope": key_rope,
        "dequant_scale_query": dequant_scale_query,
        "dequant_scale_key": dequant_scale_key,
        "dequant_scale_value": dequant_scale_value,
    }
    given = [x is not None for x in of_mla.values()]
    if learnable_sink is None:
        is_mla = all(given) and atten_mask is None and sparse_mode == _NO_MASK
        require(is_mla, "only `learnable_sink`, or MLA in int8 with no mask, is simulated")
        return latent_attention.int8_decode(
            query,
            key,
            value,
            **of_mla,
            actual_seq_kvlen=actual_seq_kvlen,
            block_table=block_table,
            num_query_heads=num_query_heads,
            num_key_value_heads=num_key_value_heads,
            softmax_scale=softmax_scale,
            input_layout=input_layout,
            block_size=block_size,
            query_quant_mode=query_quant_mode,
        )

    is_plain = not any(given) and not query_quant_mode and key.dtype is not torch.int8
    require(is_plain and input_layout == "TND", "`learnable_sink` takes 'TND', and no int8")
    kv_heads = num_key_value_heads or num_query_heads
    limits.check_heads(num_query_heads, kv_heads)
    require(num_query_heads <= _MAX_GROUP * kv_heads, f"at most {_MAX_GROUP} heads share a KV head")
    sinks = arguments.read("learnable_sink", learnable_sink, [num_query_heads], torch.bfloat16)
    queries = arguments.read("query", query, ["tokens", num_query_heads, "D"], torch.bfloat16)
    require(query.shape[2] in _SINK_HEAD_SIZES, f"the head size must be one of {_SINK_HEAD_SIZES}")
    lengths = _lengths_from_cumulative("actual_seq_qlen", actual_seq_qlen, len(query))
    totals = _read_lengths("actual_seq_kvlen", actual_seq_kvlen)
    require(len(totals) == len(lengths), "the two lists of lengths must be equally long")
    band = _window(sparse_mode, atten_mask, pre_tokens, next_tokens)
    contexts = _paged_contexts(query, key, value, kv_heads, totals, block_table, block_size)
    out, sums = _attend_packed(
        queries.float(), lengths, contexts, band, softmax_scale, with_sums=True
    )
    out *= (torch.cat(sums) - sinks[:, None]).sigmoid()  # the share that the sink leaves
    return memory.adopt(out.to(query.dtype)), memory.adopt(torch.empty(0, dtype=torch.float32))


workspace.add_out_overload(npu_fused_infer_attention_score_v2)


@host_function("a2")
def _npu_fused_infer_attention_score_v2_get_max_workspace(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **others: object
) -> torch.Tensor:
    """Return a workspace that serves such a call at any lengths."""
    return workspace.allocate(query)


def _attend_packed(
    queries: torch.Tensor,
    lengths: list[int],
    contexts: Iterator[Context],
    band: tuple[int, int],
    scale: float,
    value_size: int = 0,
    with_sums: bool = False,
) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """Return the attention of requests that lie end to end and, if asked, each's log-sum-exp."""
    out = queries.new_empty((*queries.shape[:2], value_size or queries.shape[2]))
    sums = []
    parts = zip(queries.split(lengths), contexts, out.split(lengths), strict=True)
    for part, (keys, values), target in parts:
        cached = keys.shape[1] - len(part)
        require(cached >= 0 or min(band) == _UNBOUNDED, "a query is longer than its context")
        rows = functools.partial(_window_mask, cached, keys.shape[1], *band)
        attend_masked(part, keys, values, scale, rows, target)
        if with_sums:
            sums.append(_log_sum_exp(part, keys, scale, rows(0, len(part))))
    return out, sums


def _decode(
    queries: torch.Tensor,
    contexts: Iterator[Context],
    mask: torch.Tensor | None,
    columns: int,
    scale: float,
) -> torch.Tensor:
    """Attend with one token a request, for which `sparse_mode` and the band have no effect."""
    if mask is not None:
        mask = arguments.read("atten_mask", mask, [len(queries), 1, 1, "columns"], torch.bool)
        require(mask.shape[3] >= columns, "`atten_mask` must span all of `block_table`")
    out = torch.empty_like(queries, memory_format=torch.contiguous_format)
    for row, (keys, values) in enumerate(contexts):
        seen = None
        if mask is not None:
            traffic.reads(hidden := mask[row, 0, :, : keys.shape[1]])
            seen = ~hidden
        out[row] = attend(queries[row], keys, values, scale, seen)
    return memory.adopt(out)


def _dequantized(
    contexts: Iterator[Context],
    ranges: list[tuple[torch.Tensor | None, torch.Tensor | None]],
    key: torch.Tensor,
    query: torch.Tensor,
) -> Iterator[Context]:
    """Turn each int8 q into (q + offset) * scale, with a scale for each channel."""
    given = [x for pair in ranges for x in pair if x is not None]
    require(len(given) == 4 * (key.dtype is torch.int8), "int8 goes with scales and offsets")
    if not given:
        return contexts
    key_scale, key_offset, value_scale, value_offset = (
        arguments.read("antiquant", x, [1, key.shape[2]], query.dtype)
        .float()
        .view(-1, 1, query.shape[3])
        for x in given
    )
    return (((k + key_offset) * key_scale, (v + value_offset) * value_scale) for k, v in contexts)


def _log_sum_exp(
    query: torch.Tensor, keys: torch.Tensor, scale: float, mask: torch.Tensor
) -> torch.Tensor:
    """Return [tokens, heads, 1]. It goes head by head, to bound the host's memory."""
    keys = keys[:, : mask.shape[1]].repeat_interleave(query.shape[1] // len(keys), dim=0)
    pairs = zip(query.float().unbind(1), keys, strict=True)
    return torch.stack([(scale * q @ k.T + mask).logsumexp(1, keepdim=True) for q, k in pairs], 1)


def _packed_contexts(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, kv_heads: int, ends: list[int]
) -> Iterator[Context]:
    keys = arguments.read("key", key, ["tokens", kv_heads, query.shape[2]], query.dtype)
    values = arguments.read("value", value, [*key.shape[:2], "head size"], query.dtype)
    require(value.shape[2] in (128, key.shape[2]), "a value's head size must be 128, or the key's")
    lengths = _lengths_from_cumulative("actual_seq_lengths_kv", ends, len(key))
    by_head = (x.float().transpose(0, 1).split(lengths, dim=1) for x in (keys, values))
    return zip(*by_head, strict=True)


def _paged_contexts(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    kv_heads: int,
    lengths: list[int],
    block_table: torch.Tensor,
    block_size: int,
) -> Iterator[Context]:
    limits.check_fused_block(block_size)
    heads = kv_heads, query.shape[2]
    dtype = torch.int8 if key.dtype is torch.int8 else query.dtype
    for name, tensor in ("key", key), ("value", value):
        arguments.require_on_device(name, tensor)
        arguments.require_tensor(name, tensor, dtype, ["blocks", block_size, math.prod(heads)])
    cache = Cache(key.unflatten(2, heads), value.unflatten(2, heads), *heads, dtype)
    table = arguments.read("block_table", block_table, [len(lengths), "blocks"], torch.int32)
    return (cache.context(row, length) for row, length in zip(table, lengths, strict=True))


def _window(mode: int, mask: torch.Tensor | None, behind: int, ahead: int) -> tuple[int, int]:
    """Return how many tokens back and forward a token sees, in this `sparse_mode`."""
    require(mode in (_NO_MASK, _CAUSAL, _BAND), f"`sparse_mode` {mode} is not simulated")
    if mode == _NO_MASK:
        require(mask is None, "`sparse_mode` 0 is simulated without `atten_mask` only")
        return _UNBOUNDED, _UNBOUNDED
    masks.check_fixed_flags(mask)
    return (behind, ahead) if mode == _BAND else (_UNBOUNDED, 0)


def _window_mask(
    cached: int, context: int, behind: int, ahead: int, first: int, count: int
) -> torch.Tensor:
    """Return the additive mask of `count` query tokens, from the `first`."""
    start = cached + first
    columns = min(context, start + count + ahead)
    distance = torch.arange(columns) - torch.arange(start, start + count)[:, None]
    hidden = (distance > ahead) | (distance < -behind)
    return torch.zeros(hidden.shape, dtype=torch.float32).masked_fill_(hidden, -math.inf)


def _read_lengths(name: str, lengths: Sequence[int] | None) -> list[int]:
    is_list = isinstance(lengths, list | tuple) and all(type(n) is int for n in lengths)
    require(is_list and lengths, f"`{name}` must be a list of Python integers")
    listed = list(lengths or ())
    require(len(listed) <= _MAX_REQUESTS, f"`{name}` holds at most {_MAX_REQUESTS} entries")
    return listed


def _lengths_from_cumulative(name: str, ends: Sequence[int] | None, tokens: int) -> list[int]:
    lengths = [end - start for start, end in pairwise([0, *_read_lengths(name, ends)])]
    require(
        min(lengths) > 0 and sum(lengths) == tokens,
        f"`{name}` must be cumulative, and end at the {tokens} tokens",
    )
    return lengths
