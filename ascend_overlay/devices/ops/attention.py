"""Defines attention over full K and V, with an operator for each kind of batch."""

from dataclasses import replace

import numpy as np
import torch

from ascend_overlay.devices.batch import PackedBatch
from ascend_overlay.devices.kernels import (
    MAX_PREFILL_LEN,
    SPLIT_KV_LEN,
    AttentionInputs,
    AttentionKernel,
)
from ascend_overlay.devices.native.attention import NativeAttention
from ascend_overlay.devices.op import Op, Outcome, Resolver
from ascend_overlay.devices.ops.cache import BLOCKS
from ascend_overlay.devices.ops.samples import Samples, attend, visible
from ascend_overlay.devices.shapes import AttentionShape, SampleModel

AttentionOp = Op[AttentionShape, AttentionKernel]

MAX_INT8_DECODE_LEN = 2**18  # the limit of the A2's fused operator for one token a request

_PROMPT_LENS = [5, 133, 16]
_LONG_QUERY = 150  # the 310P's splitfuse has another code path for more than 128 tokens
_IMAGE_LEN = 280  # Gemma 4's default
_COMPARED_ROWS = 40  # of a long prompt, whose every score would take the host gigabytes


def compare_paged(
    samples: Samples,
    shape: AttentionShape,
    kernel: AttentionKernel,
    query_lens: list[int],
    context_lens: list[int],
    *,
    window: int | None = None,
    int8: bool = False,
    last_rows: int = 0,
    causal: bool = True,
) -> Outcome:
    """Run one batch over a cache. Return a pair for each request, of all or of its `last_rows`."""
    batch, num_blocks, slots, new = samples.scatter(query_lens, context_lens, shape.block_size)
    query = samples.random(len(new), shape.num_heads, shape.head_size)
    key, value = samples.random(2, len(slots), shape.num_kv_heads, shape.head_size)
    where = num_blocks, shape.block_size, slots
    if int8:
        stored = [samples.cached_in_int8(*where, rows) for rows in (key, value)]
        cache, kv_scales = zip(*stored, strict=True)
    else:
        cache, kv_scales = tuple(samples.cached(*where, rows) for rows in (key, value)), ()
    scale = 1.5 * shape.head_size**-0.5
    # Large enough to take much of a short context's weight.
    sinks = samples.rounded(samples.random(shape.num_heads) + 3) if shape.has_sinks else None
    inputs = AttentionInputs(
        query=samples.put(query),
        key=samples.put(key[new]),
        value=samples.put(value[new]),
        out=samples.put(torch.zeros_like(query)),
        cache=cache,
        scale=scale,
        kv_scales=kv_scales,
        sinks=None if sinks is None else samples.put(sinks),
    )
    kernel(replace(batch, window=window, causal=causal))(inputs)
    found = (rows[-last_rows:] for rows in inputs.out.split(query_lens))
    queries = (rows[-last_rows:] for rows in query.split(query_lens))
    requests = zip(queries, key.split(context_lens), value.split(context_lens), strict=True)
    expected = (
        attend(q * scale, k, v, visible(len(q), len(k), window, causal), shape.soft_cap, sinks)
        for q, k, v in requests
    )
    return list(zip(found, expected, strict=True))


def compare_packed(
    samples: Samples,
    shape: AttentionShape,
    kernel: AttentionKernel,
    lengths: list[int],
    *,
    causal: bool,
) -> Outcome:
    """Run sequences that lie end to end, with no cache. Return a pair for each."""
    tensors = samples.random(3, sum(lengths), shape.num_heads, shape.head_size)
    query, key, value = map(samples.put, tensors)
    out = torch.zeros_like(query)
    scale = 1.5 * shape.head_size**-0.5
    batch = PackedBatch.of(np.array(lengths), causal)
    kernel(batch)(AttentionInputs(query, key, value, out, cache=(), scale=scale))
    expected = (
        attend(q * scale, k, v, visible(len(q), len(q), causal=causal))
        for q, k, v in tensors.split(lengths, dim=1)
    )
    return list(zip(out.split(lengths), expected, strict=True))


def _trial_decode(
    samples: Samples, shape: AttentionShape, kernel: AttentionKernel, int8: bool = False
) -> Outcome:
    """Run contexts at each side of a block's boundary, and then a long one alone."""
    block = shape.block_size
    return [
        pair
        for lens in ([1, block, block + 1, 2 * block + 5], [SPLIT_KV_LEN])
        for pair in compare_paged(samples, shape, kernel, [1] * len(lens), lens, int8=int8)
    ]


def _trial_prefill(samples: Samples, shape: AttentionShape, kernel: AttentionKernel) -> Outcome:
    return compare_paged(samples, shape, kernel, _PROMPT_LENS, _PROMPT_LENS)


def _trial_long(samples: Samples, shape: AttentionShape, kernel: AttentionKernel) -> Outcome:
    """Run one KV head's group alone, to keep the reference cheap."""
    group = shape._replace(num_heads=shape.num_heads // shape.num_kv_heads, num_kv_heads=1)
    lengths = [MAX_PREFILL_LEN + 30]
    return compare_paged(samples, group, kernel, lengths, lengths, last_rows=_COMPARED_ROWS)


def _trial_chunked(samples: Samples, shape: AttentionShape, kernel: AttentionKernel) -> Outcome:
    """Run short and long queries, within and beyond the fixed masks that should serve any."""
    batches = [
        ([3, 9, 40], [3, shape.block_size + 9, MAX_PREFILL_LEN + 30]),
        ([1, _LONG_QUERY], [7, _LONG_QUERY + 21]),
        ([_LONG_QUERY + 21], [MAX_PREFILL_LEN + _LONG_QUERY]),
    ]
    return [pair for lens in batches for pair in compare_paged(samples, shape, kernel, *lens)]


def _trial_windowed(samples: Samples, shape: AttentionShape, kernel: AttentionKernel) -> Outcome:
    """Run a tiny window, as only that shows one token too many, and then the layer's own."""
    far = 2 * shape.block_size + 2
    long = max(far, _LONG_QUERY)
    wide = min(shape.window or 0, 2 * MAX_PREFILL_LEN)
    batches = [
        ([1, 1, 1], [2, 9, far], 3),  # decodes may take a path of their own
        ([1, 20, 9], [far, 20, far], 3),
        # Its last rows see nothing of whole blocks, which a running softmax can turn to NaN.
        ([long], [long + 5], 3),
        ([1, 9], [5, wide + wide // 2 + 9], wide),
    ]
    return [
        pair
        for query_lens, context_lens, window in batches
        for pair in compare_paged(samples, shape, kernel, query_lens, context_lens, window=window)
    ]


def _trial_int8(samples: Samples, shape: AttentionShape, kernel: AttentionKernel) -> Outcome:
    return compare_paged(samples, shape, kernel, [1, 9], [5, shape.block_size + 30], int8=True)


def _trial_windowed_decode(
    samples: Samples, shape: AttentionShape, kernel: AttentionKernel, int8: bool = False
) -> Outcome:
    """Run a tiny window at each side of a block's boundary, and then the layer's own."""
    block = shape.block_size
    wide = min(shape.window or 0, 2 * MAX_PREFILL_LEN)
    batches = [
        ([2, 9, block, 2 * block + 2], 3),
        ([5, wide + wide // 2 + 9], wide),
        ([SPLIT_KV_LEN], wide),
    ]
    return [
        pair
        for lens, window in batches
        for pair in compare_paged(
            samples, shape, kernel, [1] * len(lens), lens, window=window, int8=int8
        )
    ]


def _trial_int8_decode(samples: Samples, shape: AttentionShape, kernel: AttentionKernel) -> Outcome:
    trial = _trial_windowed_decode if shape.window else _trial_decode
    return trial(samples, shape, kernel, int8=True)


def _trial_any_batch(samples: Samples, shape: AttentionShape, kernel: AttentionKernel) -> Outcome:
    trial = _trial_windowed if shape.window else _trial_chunked
    return trial(samples, shape, kernel)


def _trial_one_token(samples: Samples, shape: AttentionShape, kernel: AttentionKernel) -> Outcome:
    trial = _trial_windowed_decode if shape.window else _trial_decode
    return trial(samples, shape, kernel)


def _trial_two_way(samples: Samples, shape: AttentionShape, kernel: AttentionKernel) -> Outcome:
    """Run a short span and one of an image's size, with a tiny window and with the layer's own."""
    wide = min(shape.window or 0, MAX_PREFILL_LEN)
    windows = (3, wide) if shape.window else (None,)
    return [
        pair
        for window in windows
        for lens in (([9], [shape.block_size + 4]), ([_IMAGE_LEN], [_IMAGE_LEN + wide + 7]))
        for pair in compare_paged(samples, shape, kernel, *lens, window=window, causal=False)
    ]


def _trial_encoder(samples: Samples, shape: AttentionShape, kernel: AttentionKernel) -> Outcome:
    return compare_packed(samples, shape, kernel, [1, *_PROMPT_LENS], causal=False)


def _trial_expanded(samples: Samples, shape: AttentionShape, kernel: AttentionKernel) -> Outcome:
    return compare_packed(samples, shape, kernel, _PROMPT_LENS, causal=True)


def _native_paged(resolver: Resolver, shape: AttentionShape) -> AttentionKernel:
    return NativeAttention(resolver.device, shape, resolver.resolve(BLOCKS, shape.page))


def _native_packed(resolver: Resolver, shape: AttentionShape) -> AttentionKernel:
    return NativeAttention(resolver.device, shape)


def _paged(model: SampleModel) -> AttentionShape | None:
    return model.paged


def _with_sinks(model: SampleModel) -> AttentionShape | None:
    return model.attention._replace(has_sinks=True) if model.attention.window else None


def _with_soft_cap(model: SampleModel) -> AttentionShape | None:
    return model.attention._replace(soft_cap=2.0) if model.attention.window else None


# One query token a row of the batch.
DECODE = AttentionOp(
    role="decode", native=_native_paged, trial=_trial_decode, selftest_shape=_paged
)
# Nothing cached before, and at most MAX_PREFILL_LEN tokens a request.
PREFILL = AttentionOp(
    role="prefill",
    native=_native_paged,
    trial=_trial_prefill,
    selftest_shape=_paged,
    native_allows_graphs=True,
)
# The same at any length. A device that goes without takes such prompts as chunks.
LONG_PREFILL = AttentionOp(
    role="long_prefill",
    native=_native_paged,
    trial=_trial_long,
    selftest_shape=_paged,
    native_allows_graphs=True,
    optional=True,
)
# Any batch.
CHUNKED_PREFILL = AttentionOp(
    role="chunked_prefill",
    native=_native_paged,
    trial=_trial_chunked,
    selftest_shape=_paged,
    native_allows_graphs=True,
)
# Any batch that has a window.
WINDOWED = AttentionOp(
    role="windowed",
    native=_native_paged,
    trial=_trial_windowed,
    selftest_shape=lambda model: model.attention if model.attention.window else None,
    native_allows_graphs=True,
)
# One query token a row, with a window. Without it, a graph serves contexts within the window.
WINDOWED_DECODE = AttentionOp(
    role="windowed_decode",
    native=_native_paged,
    trial=_trial_windowed_decode,
    selftest_shape=WINDOWED.selftest_shape,
    native_allows_graphs=True,
    optional=True,
)
# Any batch, over an int8 cache.
INT8_ATTENTION = AttentionOp(
    role="int8_attention",
    native=_native_paged,
    trial=_trial_int8,
    selftest_shape=lambda model: model.paged if model.int8_cache else None,
    native_allows_graphs=True,
)
# One query token a row, over an int8 cache, in contexts of at most MAX_INT8_DECODE_LEN.
INT8_DECODE = AttentionOp(
    role="int8_decode",
    native=_native_paged,
    trial=_trial_int8_decode,
    selftest_shape=INT8_ATTENTION.selftest_shape,
    optional=True,
)
# Any batch, with the shape's window, over a softmax that has sinks.
SINK_ATTENTION = AttentionOp(
    role="sink_attention",
    native=_native_paged,
    trial=_trial_any_batch,
    selftest_shape=_with_sinks,
    native_allows_graphs=True,
)
# The same with one query token a row.
SINK_DECODE = AttentionOp(
    role="sink_decode",
    native=_native_paged,
    trial=_trial_one_token,
    selftest_shape=_with_sinks,
    optional=True,
)
# Those two for scores that have a soft cap, with or without sinks.
CAPPED_ATTENTION = replace(SINK_ATTENTION, role="capped_attention", selftest_shape=_with_soft_cap)
CAPPED_DECODE = replace(SINK_DECODE, role="capped_decode", selftest_shape=_with_soft_cap)
# One request that is not causal: an image's tokens, which see each other and what came before.
TWO_WAY = AttentionOp(
    role="two_way",
    native=_native_paged,
    trial=_trial_two_way,
    selftest_shape=WINDOWED.selftest_shape,
    native_allows_graphs=True,
)
# A packed batch, in which each token sees all of its sequence.
BIDIRECTIONAL = AttentionOp(
    role="bidirectional",
    native=_native_packed,
    trial=_trial_encoder,
    selftest_shape=lambda model: model.encoder,
    native_allows_graphs=True,
)
# As PREFILL on a packed batch, for MLA's K and V once they are expanded.
EXPANDED_PREFILL = AttentionOp(
    role="expanded_prefill",
    native=_native_packed,
    trial=_trial_expanded,
    selftest_shape=lambda model: model.mla.expanded if model.mla and not model.indexer else None,
    native_allows_graphs=True,
)
