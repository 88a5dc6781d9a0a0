"""Implements CANN's fused attention on the A2, for packed tokens (layout TND) and for MLA."""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch

from ascend_overlay.simulator import memory
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments, latent_attention, limits, masks
from ascend_overlay.simulator.kernels.attend import attend_masked
from ascend_overlay.simulator.kernels.cache import Cache
from ascend_overlay.simulator.refusals import Refusal, require

_HEAD_SIZES = (128, 192)
_BLOCK_SIZES = (128, 256, 384, 512)
_MAX_REQUESTS = 4096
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

    require(input_layout == "TND", f"only `input_layout` 'TND' is simulated, not {input_layout!r}")
    kv_heads = num_key_value_heads or num_heads
    limits.check_heads(num_heads, kv_heads)
    queries = arguments.read_half("query", query, ["tokens", num_heads, "head size"])
    size = query.shape[2]
    require(size in _HEAD_SIZES, f"the head size must be one of {_HEAD_SIZES}, not {size}")
    lengths = _lengths_from_cumulative("actual_seq_lengths", actual_seq_lengths, len(query))
    behind, ahead = _window(sparse_mode, atten_mask, pre_tokens, next_tokens)

    require(len(totals) == len(lengths), "the two lists of lengths must be equally long")
    if block_table is None:
        contexts = _packed_contexts(query, key, value, kv_heads, totals)
    else:
        contexts = _paged_contexts(query, key, value, kv_heads, totals, block_table, block_size)

    value_size = value.shape[2] if block_table is None else size
    out = torch.empty((*query.shape[:2], value_size), dtype=query.dtype, device=memory.CPU)
    sums = []
    parts = zip(queries.split(lengths), contexts, out.split(lengths), strict=True)
    for part, (keys, values), target in parts:
        cached = keys.shape[1] - len(part)
        require(cached >= 0 or sparse_mode == _NO_MASK, "a query is longer than its context")
        rows = functools.partial(_window_mask, cached, keys.shape[1], behind, ahead)
        attend_masked(part, keys, values, scale, rows, target)
        if softmax_lse_flag:
            sums.append(_log_sum_exp(part, keys, scale, rows(0, len(part))))
    return memory.adopt(out), memory.adopt(torch.cat(sums)) if sums else softmax_lse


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
    require(block_size in _BLOCK_SIZES, f"`block_size` must be one of {_BLOCK_SIZES}")
    heads = kv_heads, query.shape[2]
    for name, tensor in ("key", key), ("value", value):
        arguments.require_on_device(name, tensor)
        arguments.require_tensor(
            name, tensor, query.dtype, ["blocks", block_size, math.prod(heads)]
        )
    cache = Cache(key.unflatten(2, heads), value.unflatten(2, heads), *heads, query.dtype)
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
