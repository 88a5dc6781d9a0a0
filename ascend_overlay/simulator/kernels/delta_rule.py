"""Implements the A2's gated delta rule, token by token and in chunks."""

from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_overlay.simulator import memory, traffic
from ascend_overlay.simulator.counters import TALLY
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.refusals import require
from ascend_overlay.simulator.shapes_only import turns

_MAX_RECURRENT_TOKENS = 8  # of one request
_CHUNK = 64


class _Tokens(NamedTuple):
    """Holds the inputs in float32, with a query and a key for each value head."""

    query: Tensor
    key: Tensor
    value: Tensor
    beta: Tensor
    g: Tensor


@kernel("a2", misreads="value")
def npu_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    g: Tensor,
) -> Tensor:
    """Return the outputs, and write the state after each token to that token's block of `state`.

    A request starts from the block of its first token.
    """
    tokens = _read_tokens(query, key, value, beta, g, max_heads=256, max_size=512)
    require(not (tokens.g >= 0).any(), "each `g` must be below 0")
    count, heads, size = value.shape
    dtype = torch.float32 if state.dtype == torch.float32 else torch.bfloat16
    states = arguments.output("state", state, ["blocks", heads, size, query.shape[2]], dtype)
    require(count <= len(states), f"{count} tokens need as many blocks, not {len(states)}")
    lengths = _read_lengths(actual_seq_lengths, count)
    require(lengths.max() <= _MAX_RECURRENT_TOKENS, "a request may have at most 8 tokens")
    blocks = arguments.read("ssm_state_indices", ssm_state_indices, [count], torch.int32)
    require(blocks.min() >= 0 and blocks.max() < len(states), "a state index is out of range")

    out = torch.empty(value.shape)
    rows = lengths.cumsum(0) - lengths
    current = states[blocks[rows]].float()
    traffic.reads(states, blocks[rows])
    traffic.computes(7 * count * states[0].numel())
    for step in range(int(lengths.max())):
        if not (going := lengths > step).all():
            lengths, rows, current = lengths[going], rows[going], current[going]
        now = _Tokens(*(x[rows + step] for x in tokens))
        current *= now.g.exp()[..., None, None]
        update = now.beta[..., None] * (now.value - (current @ now.key[..., None])[..., 0])
        current.addcmul_(update[..., None], now.key[:, :, None])
        _store(states, blocks[rows + step], current.to(dtype))
        out[rows + step] = (current @ now.query[..., None])[..., 0]
    return memory.adopt((scale * out).bfloat16())


def _store(states: Tensor, blocks: Tensor, values: Tensor) -> None:
    """Write blocks. One that gets the values it had takes the time, but can race with no reader."""
    is_same = (states[blocks] == values).flatten(1).all(1)
    traffic.writes(states, blocks[~is_same])
    TALLY.bytes_written["npu_recurrent_gated_delta_rule"] += int(is_same.sum()) * states[0].nbytes
    states[blocks] = values


@kernel("a2", misreads="value")
def npu_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    beta: Tensor,
    initial_state: Tensor,
    actual_seq_lengths: Tensor,
    scale: float,
    g: Tensor,
) -> tuple[Tensor, Tensor]:
    """Return the outputs, and each request's state after its last token."""
    tokens = _read_tokens(query, key, value, beta, g, max_heads=64, max_size=128)
    require(not ((tokens.g < -1) | (tokens.g > 0)).any(), "each `g` must be in [-1, 0]")
    lengths = _read_lengths(actual_seq_lengths, len(value)).tolist()
    shape = [len(lengths), *value.shape[1:], query.shape[2]]
    states = arguments.read("initial_state", initial_state, shape, torch.bfloat16).float()
    traffic.computes(6 * len(value) * states[0].numel())
    out = torch.zeros(value.shape, dtype=torch.bfloat16)
    for state, (start, stop) in zip(states, pairwise([0, *accumulate(lengths)]), strict=True):
        for first in turns(range(start, stop, _CHUNK)):
            rows = slice(first, min(first + _CHUNK, stop))
            chunk = _Tokens(*(x[rows].transpose(0, 1) for x in tokens))
            out[rows] = scale * _advance(state, chunk).transpose(0, 1)
    return memory.adopt(out), memory.adopt(states.bfloat16())


def _advance(state: Tensor, chunk: _Tokens) -> Tensor:
    """Advance one request's state in place, and return the outputs. Heads come first."""
    total = chunk.g.cumsum(1)[..., None]
    between, beta = (total - total.mT).exp().tril(), chunk.beta[..., None]
    updates = torch.linalg.solve_triangular(
        beta * between * (chunk.key @ chunk.key.mT),
        beta * (chunk.value - total.exp() * (chunk.key @ state.mT)),
        upper=False,
        unitriangular=True,
    )
    out = total.exp() * (chunk.query @ state.mT)
    out += (between * (chunk.query @ chunk.key.mT)) @ updates
    state.mul_(total[:, -1:].exp()).baddbmm_(updates.mT * between[:, -1:], chunk.key)
    return out


def _read_tokens(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    beta: Tensor,
    g: Tensor,
    *,
    max_heads: int,
    max_size: int,
) -> _Tokens:
    """Check what both operators ask of their inputs. A NaN is passed on, as on a card."""
    half = torch.bfloat16
    queries = arguments.read("query", query, ["tokens", "key heads", "key size"], half).float()
    keys = arguments.read("key", key, query.shape, half).float()
    values = arguments.read("value", value, [len(query), "heads", "size"], half).float()
    count, heads, size = value.shape
    require(heads <= max_heads, f"there may be at most {max_heads} heads, not {heads}")
    require(heads % query.shape[1] == 0, "the key heads must divide the value heads")
    require(max(size, query.shape[2]) <= max_size, f"a head's size may be at most {max_size}")
    betas = arguments.read("beta", beta, [count, heads], half).float()
    require(not ((betas <= 0) | (betas >= 1)).any(), "each `beta` must be in (0, 1)")
    for name, x in ("query", queries), ("key", keys):
        require(not (x.abs() > 1).any(), f"each value of `{name}` must be in [-1, 1]")
    key_head = torch.arange(heads) // (heads // query.shape[1])
    decays = arguments.read("g", g, [count, heads], torch.float32)
    return _Tokens(queries[:, key_head], keys[:, key_head], values, betas, decays)


def _read_lengths(actual_seq_lengths: Tensor, count: int) -> Tensor:
    lengths = arguments.read("actual_seq_lengths", actual_seq_lengths, ["requests"], torch.int32)
    require(lengths.min() > 0, "each of `actual_seq_lengths` must be above 0")
    require(lengths.sum() == count, f"`actual_seq_lengths` must sum to the {count} tokens")
    return lengths
