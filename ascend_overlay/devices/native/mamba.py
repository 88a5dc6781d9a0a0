"""Computes the convolution and the scan of Mamba 2 and gated delta layers, in plain torch.

All arithmetic is in float32. G is the key heads, and R the value heads that share each one.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.batch import StateBatch, ordinals
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Convolve, Scan, ScanInputs
from ascend_overlay.math_utils import cdiv

CHUNK = 64  # tokens that a prefill takes at once; a power of two
_MAX_CHUNKS = 32  # held at once, unless one request alone has more. Also bounds the states held.


def convolve(device: Device, width: int, batch: StateBatch) -> Convolve:
    kept = width - 1
    lens = batch.query_lens
    # Each request's kept inputs lie before all new ones, in the table that `rows` indexes.
    first_kept, first_new = np.arange(len(lens)) * kept, len(lens) * kept + lens.cumsum() - lens

    def rows(requests: np.ndarray, positions: np.ndarray) -> Tensor:
        found = np.where(positions < 0, first_kept[requests] + kept, first_new[requests])
        return device.upload(found + positions, torch.int64)

    everyone = np.arange(len(lens))
    taps = rows(everyone.repeat(lens), ordinals(lens) + np.arange(-kept, 0)[:, None])
    last = rows(everyone[:, None], lens[:, None] + np.arange(-kept, 0))
    blocks = device.upload(batch.blocks, torch.int64)

    def run(x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
        table = torch.cat((states.index_select(0, blocks).flatten(0, 1).to(x.dtype), x))
        states.index_copy_(0, blocks, table[last].to(states.dtype))
        *earlier, current = weight.float().T
        total = x * current
        for tap, factor in zip(taps, earlier, strict=True):
            total += table.index_select(0, tap) * factor
        return functional.silu(total if bias is None else total + bias).to(x.dtype)

    return run


def scan_decode(device: Device, batch: StateBatch) -> Scan:
    blocks = device.upload(batch.blocks, torch.int64)

    def scan(inputs: ScanInputs) -> Tensor:
        parts = (slice(first, first + _MAX_CHUNKS) for first in range(0, len(batch), _MAX_CHUNKS))
        return torch.cat([_step(inputs.take(part), blocks[part]) for part in parts])

    return scan


def _step(inputs: ScanInputs, blocks: Tensor) -> Tensor:
    groups = inputs.key.shape[1], -1
    query, key = (x.float()[:, :, None, None] for x in (inputs.query, inputs.key))
    state = inputs.states.index_select(0, blocks).float().unflatten(1, groups)
    state *= inputs.log_decay.exp().unflatten(1, groups)[..., None, None]
    update = inputs.value.float().unflatten(1, groups)[..., None]
    if inputs.beta is not None:
        update = (update - state @ key.mT) * inputs.beta.unflatten(1, groups)[..., None, None]
    state.addcmul_(update, key)
    inputs.states.index_copy_(0, blocks, state.flatten(1, 2).to(inputs.states.dtype))
    return (state @ query.mT).flatten(1, 2).squeeze(-1).to(inputs.value.dtype)


class _Chunks(NamedTuple):
    """Holds some requests, longest first, cut into chunks: all first ones, then all second ones."""

    tokens: slice
    blocks: Tensor
    rounds: list[slice]  # of the chunks
    rows: Tensor  # [chunks, CHUNK], counted from `tokens.start`; padding is one past the last
    places: Tensor  # where each token is among those


def scan_prefill(device: Device, batch: StateBatch) -> Scan:
    runs = [_cut(device, batch, requests) for requests in _bounded_runs(batch)]
    return lambda inputs: torch.cat([_scan(inputs.take(run.tokens), run) for run in runs])


def _bounded_runs(batch: StateBatch) -> Iterator[slice]:
    start = total = 0
    for row, chunks in enumerate(cdiv(batch.query_lens, CHUNK).tolist()):
        if total and total + chunks > _MAX_CHUNKS:
            yield slice(start, row)
            start, total = row, 0
        total += chunks
    yield slice(start, len(batch))


def _cut(device: Device, batch: StateBatch, requests: slice) -> _Chunks:
    lens = batch.query_lens[requests]
    first = int(batch.query_lens[: requests.start].sum())
    total = int(lens.sum())
    order = np.argsort(-lens, kind="stable")
    offsets = np.arange(0, lens.max(), CHUNK)
    number, rank = np.nonzero(offsets[:, None] < lens[order])
    positions, request = offsets[number, None] + np.arange(CHUNK), order[rank, None]
    rows = np.where(positions < lens[request], (lens.cumsum() - lens)[request] + positions, total)
    ends = np.bincount(number).cumsum().tolist()
    index = partial(device.upload, dtype=torch.int64)
    return _Chunks(
        tokens=slice(first, first + total),
        blocks=index(batch.blocks[requests][order]),
        rounds=list(map(slice, [0, *ends], ends)),
        rows=index(rows),
        places=index(np.argsort(rows, axis=None, kind="stable")[:total]),
    )


def _scan(inputs: ScanInputs, chunks: _Chunks) -> Tensor:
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

    states = inputs.states.index_select(0, chunks.blocks).float().unflatten(1, groups)
    results = []
    for now in chunks.rounds:
        state, update = states[: now.stop - now.start], value[now]
        if inputs.beta is not None:
            update = solve[now] @ (update - from_start[now] * (key[now] @ state.mT))
        results.append(from_start[now] * (query[now] @ state.mT) + within[now] @ update)
        state *= from_start[now, :, :, -1:]
        state += (update.mT * to_end[now]) @ key[now]
    inputs.states.index_copy_(0, chunks.blocks, states.flatten(1, 2).to(inputs.states.dtype))
    by_token = torch.cat(results).to(inputs.value.dtype).flatten(1, 2).transpose(1, 2)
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
