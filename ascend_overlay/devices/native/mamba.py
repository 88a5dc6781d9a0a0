"""Computes the convolution and the scan of Mamba 2 and gated delta layers, in plain torch.

Sums are in float32. B is the requests, G the key heads, and R the value heads that share each one.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import ordinals
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Convolve, Scan, ScanInputs
from ascend_overlay.devices.mamba_batch import NULL_BLOCK, StateBatch
from ascend_overlay.devices.shapes import MambaShape
from ascend_overlay.math_utils import cdiv

CHUNK = 64  # tokens that a prefill takes at once; a power of two
_MAX_CHUNKS = 32  # held at once, unless one request alone has more. Also bounds the states held.
_HOST_VALUES = 2**19  # of the states that the host decodes at once, so that they stay in its caches


class StateAccess:
    """Reads and writes the states of a batch's requests, in any layer's cache.

    A cache may be a transposed view. It is indexed as it is stored, since CANN would copy all of a
    strided tensor out and back. That could undo a load on the stream of the transfers.
    """

    def __init__(self, device: Device, batch: StateBatch) -> None:
        if batch.on_device is None:
            table = device.upload(np.ascontiguousarray(batch.table), torch.int64)
        else:
            table = batch.on_device
        self._sources, self._blocks = table[0], table[1:].long()  # index_copy_ takes no other
        self._may_start_anew = batch.on_device is not None or NULL_BLOCK in batch.sources
        self.num_states = len(self._blocks)  # that are kept of each request

    def read(self, cache: Tensor) -> Tensor:
        """Return a copy of each request's state before the step."""
        if self._may_start_anew:  # padding has written there, perhaps in the layer before
            cache[NULL_BLOCK].zero_()
        if cache.is_contiguous():
            return cache.index_select(0, self._sources)
        return cache.mT.index_select(0, self._sources).mT

    def write(self, cache: Tensor, states: Tensor, token: int | slice = 0) -> None:
        """Write each request's state after one token, or after several, one token after another."""
        if not cache.is_contiguous():
            cache, states = cache.mT, states.mT
        cache.index_copy_(0, self._blocks[token].flatten(), states.to(cache.dtype))


def convolve(device: Device, width: int, batch: StateBatch) -> Convolve:
    access, kept, lens = StateAccess(device, batch), width - 1, batch.query_lens
    if (lens == 1).all():
        return partial(_convolve_one_token, access)
    if access.num_states > 1:
        return partial(_convolve_drafts, access)
    # Each request's kept inputs lie before all new ones, in the table that `rows` indexes.
    first_kept, first_new = np.arange(len(lens)) * kept, len(lens) * kept + lens.cumsum() - lens

    def rows(requests: np.ndarray, positions: np.ndarray) -> Tensor:
        found = np.where(positions < 0, first_kept[requests] + kept, first_new[requests])
        return device.upload(found + positions, torch.int64)

    everyone = np.arange(len(lens))
    taps = rows(everyone.repeat(lens), ordinals(lens) + np.arange(-kept, 0)[:, None])
    last = rows(everyone[:, None], lens[:, None] + np.arange(-kept, 0))

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, cache: Tensor) -> Tensor:
        table = torch.cat((access.read(cache).flatten(0, 1).to(x.dtype), x))
        access.write(cache, table[last])
        *earlier, current = weight
        total = x * current
        for tap, factor in zip(taps, earlier, strict=True):
            total.addcmul_(table.index_select(0, tap), factor)
        return _activate(total, bias)

    return run


def _convolve_one_token(
    access: StateAccess, x: Tensor, weight: Tensor, bias: Tensor | None, cache: Tensor
) -> Tensor:
    window = torch.cat((access.read(cache), x[:, None]), 1)
    access.write(cache, window[:, 1:])
    return _activate((window * weight).sum(1), bias)


def _convolve_drafts(
    access: StateAccess, x: Tensor, weight: Tensor, bias: Tensor | None, cache: Tensor
) -> Tensor:
    whole = torch.cat((access.read(cache), x.unflatten(0, (-1, access.num_states))), 1)
    windows = torch.stack([whole[:, t : t + len(weight)] for t in range(access.num_states)])
    access.write(cache, windows.flatten(0, 1)[:, 1:], slice(None))
    return _activate((windows * weight).sum(2), bias).transpose(0, 1).flatten(0, 1)


def _activate(total: Tensor, bias: Tensor | None) -> Tensor:
    return functional.silu(total if bias is None else total.add_(bias), inplace=True)


def scan_decode(device: Device, shape: MambaShape, batch: StateBatch) -> Scan:
    most = len(batch)  # a card takes all at once, for the fewest launches
    if device.is_host:
        most = cdiv(_HOST_VALUES, shape.value_heads * shape.value_size * shape.key_size)
    length = batch.blocks.size // len(batch)
    return joined(
        [
            (
                slice(first * length, (first + most) * length),
                partial(_decode, StateAccess(device, batch.take(slice(first, first + most)))),
            )
            for first in range(0, len(batch), most)
        ]
    )


def joined(scans: list[tuple[slice, Scan]]) -> Scan:
    """Return one scan that runs each of these on its own tokens, which cover a step in order."""
    if len(scans) == 1:
        return scans[0][1]
    return lambda inputs: torch.cat([scan(inputs.take(tokens)) for tokens, scan in scans])


def _decode(access: StateAccess, inputs: ScanInputs) -> Tensor:
    """Advance each state token by token, and write it after each."""
    state, count = access.read(inputs.states), access.num_states
    results = []
    for token in range(count):
        result, state = _step(state, inputs.take(slice(token, None, count)))
        state = state.to(inputs.states.dtype)  # as a step without drafts would read it
        access.write(inputs.states, state, token)
        results.append(result)
    return torch.stack(results, 1).flatten(0, 1) if count > 1 else results[0]


def _step(state: Tensor, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """Return one token's results and the new states, going over those as seldom as torch allows."""
    groups = inputs.key.shape[1], -1
    state = state.unflatten(1, groups)  # [B, G, R, value size, key size]
    if state.is_cpu:  # where that costs less than arithmetic in 16 bits
        state = state.float()
    decay = inputs.log_decay.exp().unflatten(1, groups)[..., None]
    update = inputs.value.unflatten(1, groups)
    if inputs.beta is None:
        state = _decay_and_add(state, decay, update, inputs.key)
        result = _recall(state, inputs.query[:, :, None])[:, :, 0].float()
    else:
        # The old state is read once, for the key and the query together, since
        # new state @ query = decay * (old state @ query) + (key . query) * update.
        probes = torch.stack((inputs.query, inputs.key), 2)
        by_query, by_key = (_recall(state, probes) * decay[:, :, None]).unbind(2)
        update = (update - by_key).mul_(inputs.beta.unflatten(1, groups)[..., None])
        result = torch.addcmul(by_query, update, (probes @ probes.mT)[..., :1, 1:])
        state = _decay_and_add(state, decay, update, inputs.key)
    return result.flatten(1, 2), state.flatten(1, 2)


def _recall(state: Tensor, probes: Tensor) -> Tensor:
    """Return state @ probe as [B, G, probes, R, value size], for probes [B, G, probes, size]."""
    return (probes.to(state.dtype) @ state.flatten(2, 3).mT).unflatten(3, state.shape[2:4])


def _decay_and_add(state: Tensor, decay: Tensor, update: Tensor, key: Tensor) -> Tensor:
    """Return decay * state + update x key. It may overwrite `state`."""
    factors = update[..., None], key[:, :, None, None]
    if state.dtype == torch.float32:
        return state.mul_(decay[..., None]).addcmul_(*factors)
    # The decayed state must not be rounded on its own, or a decay near 1 would be lost.
    return torch.mul(*factors, out=torch.empty_like(state)).addcmul_(state, decay[..., None])


class _Chunks(NamedTuple):
    """Holds some requests, longest first, cut into chunks: all first ones, then all second ones."""

    access: StateAccess
    rounds: list[slice]  # of the chunks
    rows: Tensor  # [chunks, CHUNK]; padding is one past the last token
    places: Tensor  # where each token is among those


def scan_prefill(device: Device, batch: StateBatch) -> Scan:
    return joined(
        [(tokens, partial(_scan, _cut(device, run))) for tokens, run in bounded_runs(batch)]
    )


def bounded_runs(batch: StateBatch) -> Iterator[tuple[slice, StateBatch]]:
    """Yield a batch in parts that bound a prefill's memory, each with the slice of its tokens."""
    starts = [0]
    total = 0
    for row, chunks in enumerate(cdiv(batch.query_lens, CHUNK).tolist()):
        if total and total + chunks > _MAX_CHUNKS:
            starts.append(row)
            total = 0
        total += chunks
    first_tokens = [0, *batch.query_lens.cumsum().tolist()]
    for start, stop in pairwise([*starts, len(batch)]):
        yield slice(first_tokens[start], first_tokens[stop]), batch.take(slice(start, stop))


def _cut(device: Device, batch: StateBatch) -> _Chunks:
    lens = batch.query_lens
    total = int(lens.sum())
    order = np.argsort(-lens, kind="stable")
    offsets = np.arange(0, lens.max(), CHUNK)
    number, rank = np.nonzero(offsets[:, None] < lens[order])
    positions, request = offsets[number, None] + np.arange(CHUNK), order[rank, None]
    rows = np.where(positions < lens[request], (lens.cumsum() - lens)[request] + positions, total)
    ends = np.bincount(number).cumsum().tolist()
    index = partial(device.upload, dtype=torch.int64)
    return _Chunks(
        access=StateAccess(device, batch.take(order)),
        rounds=list(map(slice, [0, *ends], ends)),
        rows=index(rows),
        places=index(np.argsort(rows, axis=None, kind="stable")[:total]),
    )


def _scan(chunks: _Chunks, inputs: ScanInputs) -> Tensor:
    """Scan chunks. Within one, tokens meet in matrix products; only the state goes in turn."""
    groups = inputs.key.shape[1], -1

    def chunked(x: Tensor) -> Tensor:
        """Return [chunks, G, R or 1, CHUNK, size]. The zeros of padding change no state."""
        padded = torch.cat((x, x.new_zeros(1, *x.shape[1:])))[chunks.rows]
        return padded.float().unflatten(2, groups).permute(0, 2, 3, 1, 4)

    query, key, value = chunked(inputs.query), chunked(inputs.key), chunked(inputs.value)
    faded = chunked(inputs.log_decay[..., None]).cumsum(3)  # since the chunk began
    steps = torch.arange(CHUNK, dtype=torch.int32, device=faded.device)
    between = (faded - faded.mT).masked_fill_(steps[:, None] < steps, -torch.inf).exp_()
    from_start, to_end = faded.exp(), between[..., -1:, :]
    within = (query @ key.mT) * between
    if inputs.beta is not None:
        beta = chunked(inputs.beta[..., None])
        # Each update depends on those before it, through a triangular system.
        solve = _invert_unit_lower((key @ key.mT) * between * beta, steps) * beta.mT

    states = chunks.access.read(inputs.states).float().unflatten(1, groups)
    results = []
    for now in chunks.rounds:
        state, update = states[: now.stop - now.start], value[now]
        if inputs.beta is not None:
            update = solve[now] @ (update - from_start[now] * (key[now] @ state.mT))
        results.append(from_start[now] * (query[now] @ state.mT) + within[now] @ update)
        state *= from_start[now, :, :, -1:]
        state += (update.mT * to_end[now]) @ key[now]
    chunks.access.write(inputs.states, states.flatten(1, 2))
    by_token = torch.cat(results).flatten(1, 2).transpose(1, 2)
    return by_token.flatten(0, 1).index_select(0, chunks.places)


def _invert_unit_lower(matrix: Tensor, steps: Tensor) -> Tensor:
    """Invert 1 + what is below the diagonal, by merging ever larger diagonal blocks.

    An NPU may lack a triangular solver, and the power series cancels too badly.
    """
    inverse = (steps[:, None] == steps).float()
    for level in range(CHUNK.bit_length() - 1):
        half = steps // 2**level
        corner = (half[:, None] == half + 1) & (half % 2 == 0)
        inverse = inverse - inverse @ (matrix * corner) @ inverse
    return inverse
