"""Defines the convolution and the scan of Mamba 2 and gated delta layers."""

from functools import partial

import numpy as np
import torch
from torch.nn import functional

from ascend_overlay.devices.batch import ordinals
from ascend_overlay.devices.kernels import ConvolutionKernel, ScanInputs, ScanKernel
from ascend_overlay.devices.mamba_batch import NULL_BLOCK, StateBatch
from ascend_overlay.devices.native import mamba as native
from ascend_overlay.devices.op import TOLERANCE, Op, Outcome
from ascend_overlay.devices.ops.samples import Samples
from ascend_overlay.devices.shapes import MambaShape

_CHANNELS = 80  # in the convolution's trial


def compare_convolution(
    samples: Samples,
    shape: MambaShape,
    kernel: ConvolutionKernel,
    lengths: list[int],
    drafts: bool = False,
) -> Outcome:
    """Run one batch. Return a pair for its results, and one for the inputs that it cached."""
    batch, num_blocks = _scattered_batch(samples, lengths, drafts)
    x = samples.random(sum(lengths), _CHANNELS)
    weight = samples.random(shape.conv_width, _CHANNELS)
    bias = samples.random(_CHANNELS)
    states = samples.random(num_blocks, shape.conv_width - 1, _CHANNELS)
    cache = samples.put(states)
    found = kernel(batch)(samples.put(x), samples.move(weight), samples.put(bias), cache)
    states[NULL_BLOCK] = 0
    expected = []
    for source, blocks, new in zip(batch.sources, _by_token(batch), x.split(lengths), strict=True):
        whole = torch.cat((states[source], new))
        total = (whole.unfold(0, shape.conv_width, 1) * weight.T).sum(-1) + bias
        expected.append(total * total.sigmoid())
        for first, block in enumerate(blocks, 1):
            states[block] = whole[first : first + shape.conv_width - 1]
    return [(found, torch.cat(expected)), (cache[1:], states[1:])]


def _convolution_trial(samples: Samples, shape: MambaShape, kernel: ConvolutionKernel) -> Outcome:
    compare = partial(compare_convolution, samples, shape, kernel)
    return compare([1, 1, 1]) + compare([1, 2, 19]) + compare([3, 3, 3], drafts=True)


def compare_scan(
    samples: Samples,
    shape: MambaShape,
    kernel: ScanKernel,
    lengths: list[int],
    drafts: bool = False,
) -> Outcome:
    """Run one batch, beside the recurrence token by token. Return its results and its states."""
    batch, num_blocks = _scattered_batch(samples, lengths, drafts)
    num_tokens, heads = sum(lengths), shape.value_heads
    directions = samples.random(2, num_tokens, shape.key_heads, shape.key_size)
    if shape.delta_rule:
        directions = functional.normalize(directions, dim=-1)
    query, key = samples.rounded(directions)
    value = samples.random(num_tokens, heads, shape.value_size)
    # As in trained models, some heads forget in a hundred tokens, and others in one.
    log_decay = samples.random(num_tokens, heads).abs() * -torch.logspace(-2, 1, heads)
    beta = samples.rounded(samples.random(num_tokens, heads).sigmoid() * shape.max_beta)
    states = samples.random(num_blocks, heads, shape.value_size, shape.key_size, scale=0.2)
    inputs = ScanInputs(
        query=samples.move(query),
        key=samples.move(key),
        value=samples.move(value),
        log_decay=samples.move(log_decay),
        beta=samples.put(beta) if shape.delta_rule else None,
        states=samples.move(states.to(shape.state_dtype, copy=True)),
    )
    found = kernel(batch)(inputs)
    query, key = (x.repeat_interleave(heads // shape.key_heads, 1) for x in (query, key))
    states[NULL_BLOCK] = 0
    expected = torch.empty_like(value)
    blocks = np.concatenate(_by_token(batch))
    sources = np.where(
        ordinals(batch.query_lens), np.roll(blocks, 1), batch.sources.repeat(lengths)
    )
    for t, (source, block) in enumerate(zip(sources, blocks, strict=True)):
        state = states[source] * log_decay[t, :, None, None].exp()
        update = value[t]
        if shape.delta_rule:
            update = beta[t, :, None] * (update - torch.einsum("hvk,hk->hv", state, key[t]))
        states[block] = state + torch.einsum("hv,hk->hvk", update, key[t])
        expected[t] = torch.einsum("hvk,hk->hv", states[block], query[t])
    return [(found, expected), (inputs.states[1:], states[1:])]


def _decode_trial(samples: Samples, shape: MambaShape, kernel: ScanKernel) -> Outcome:
    compare = partial(compare_scan, samples, shape, kernel)
    return compare([1, 1, 1]) + compare([3, 3, 3], drafts=True)


def _by_token(batch: StateBatch) -> list[np.ndarray]:
    """Return, for each request, the block that holds its state after each token."""
    return [np.broadcast_to(x, n) for x, n in zip(batch.blocks, batch.query_lens, strict=True)]


def _scattered_batch(samples: Samples, lengths: list[int], drafts: bool) -> tuple[StateBatch, int]:
    """Return requests in random blocks, and the cache's size. Other blocks must stay as they are.

    The requests take turns to move on from a checkpoint, to stay in their block, and to be new.
    """
    count, height = len(lengths), 1 + (lengths[0] if drafts else 1)
    ids = samples.permutation(height * count).numpy().reshape(height, count) + 1
    sources = np.choose(np.arange(count) % 3, (ids[-1], ids[0], NULL_BLOCK))
    return StateBatch(np.array(lengths), sources, ids[:-1].T if drafts else ids[0]), ids.size + 1


def _tolerance_of_state(shape: MambaShape) -> float:
    """Allow for a state that is coarser than the model's dtype."""
    return max(TOLERANCE[shape.dtype], TOLERANCE[shape.state_dtype])


CONVOLVE = Op[MambaShape, ConvolutionKernel](
    role="convolve",
    native=lambda resolver, shape: partial(native.convolve, resolver.device, shape.conv_width),
    trial=_convolution_trial,
    selftest_shape=lambda model: model.mamba,
    native_allows_graphs=True,
)
# One token a request, or as many for each, with the state after each one kept.
SCAN_DECODE = Op[MambaShape, ScanKernel](
    role="scan_decode",
    native=lambda resolver, shape: partial(native.scan_decode, resolver.device, shape),
    trial=_decode_trial,
    selftest_shape=lambda model: model.mamba,
    tolerance=_tolerance_of_state,
    native_allows_graphs=True,
)
# Any batch.
SCAN_PREFILL = Op[MambaShape, ScanKernel](
    role="scan_prefill",
    native=lambda resolver, shape: partial(native.scan_prefill, resolver.device),
    trial=partial(compare_scan, lengths=[2, 70, 3]),
    selftest_shape=lambda model: model.mamba,
    tolerance=_tolerance_of_state,
    native_allows_graphs=True,
)
