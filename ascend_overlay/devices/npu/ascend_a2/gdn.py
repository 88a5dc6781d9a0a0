"""Offers the A2's and A3's gated delta operators. The one for decode serves Mamba 2 too.

Both operators are given extra tokens whose key is zero. Such a token only decays the state.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Scan, ScanInputs, ScanKernel
from ascend_overlay.devices.mamba_batch import NULL_BLOCK, StateBatch
from ascend_overlay.devices.native.mamba import StateAccess, bounded_runs, joined
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.mamba import SCAN_DECODE, SCAN_PREFILL
from ascend_overlay.devices.shapes import MambaShape

CANDIDATES = CandidateTable()
_MAX_DECODE_HEADS, _MAX_DECODE_SIZE = 256, 512
_MAX_DECODE_TOKENS = 8  # of one request
_MAX_PREFILL_HEADS, _MAX_PREFILL_SIZE = 64, 128
# Both take 0 < beta < 1, and the decode g < 0. Rounding can reach those ends.
_TINY = 2.0**-100
_BETA_RANGE = _TINY, 1 - 2.0**-8
# The prefill takes no g below -1, so this many tokens share each token's decay. A stronger one
# leaves exp(-8) of the state, which is a tenth of what rounding to bfloat16 may change.
_DECAY_STEPS = 8
_SHRINK = 2.0**-30  # a power of two, so that scaling by it rounds nothing


def _takes(shape: MambaShape, max_heads: int, max_size: int) -> bool:
    fits = shape.value_heads <= max_heads and max(shape.key_size, shape.value_size) <= max_size
    return fits and shape.max_beta == 1 and shape.dtype == torch.bfloat16


@CANDIDATES.offer(SCAN_DECODE)
def _offer_decode(device: Device, shape: MambaShape) -> list[Candidate[ScanKernel]]:
    if shape.state_dtype == torch.float16 or not _takes(shape, _MAX_DECODE_HEADS, _MAX_DECODE_SIZE):
        return []
    kernel = _decode if shape.delta_rule else _decode_plain_sum
    return [Candidate("npu_recurrent_gated_delta_rule", partial(kernel, device))]


def _decode_plain_sum(device: Device, batch: StateBatch) -> Scan:
    """Prepare Mamba 2's step as a delta rule with tiny keys, and values that are as much larger.

    Their product is as before. What the rule takes out of the state goes with the key's square, and
    vanishes. The queries shrink too, as the operator takes no value beyond 1.
    """
    by_delta_rule = _decode(device, batch, scale=1 / _SHRINK)

    def scaled(x: Tensor, factor: float) -> Tensor:
        return torch.mul(x, factor, out=x.new_empty(x.shape, dtype=torch.bfloat16))

    def scan(inputs: ScanInputs) -> Tensor:
        return by_delta_rule(
            inputs._replace(
                query=scaled(inputs.query, _SHRINK),
                key=scaled(inputs.key, _SHRINK),
                value=scaled(inputs.value, 2 / _SHRINK),
                beta=torch.full_like(inputs.log_decay, 0.5, dtype=torch.bfloat16),
            )
        )

    return scan


def _decode(device: Device, batch: StateBatch, scale: float = 1.0) -> Scan:
    """Prepare a step in which each request has an idle token, and then its own.

    The operator starts from the block of a request's first token, and writes the state after each
    token to that token's block. So the idle one rewrites the source as it was, and the real ones
    write the new blocks. All of padding's are idle, which keeps the null block zero.
    """
    if batch.on_device is None:
        table = device.upload(np.ascontiguousarray(batch.table.T), torch.int32)
    else:
        table = torch.stack(batch.on_device.unbind(), 1)
    length, most = table.shape[1] - 1, _MAX_DECODE_TOKENS - 1
    # With more drafts than a call takes, the next starts from the last block of the one before.
    rounds = [
        (slice(first, first + most), _round(device, table[:, first : first + most + 1], scale))
        for first in range(0, length, most)
    ]

    def scan(inputs: ScanInputs) -> Tensor:
        assert inputs.beta is not None
        tensors = (
            *(x.bfloat16() for x in (inputs.query, inputs.key, inputs.value)),
            inputs.beta.bfloat16().clamp(*_BETA_RANGE),
            inputs.log_decay.clamp(max=-_TINY),
        )
        by_request = [x.unflatten(0, (-1, length)) for x in tensors]
        inputs.states[NULL_BLOCK].zero_()
        results = [run(inputs.states, [x[:, tokens] for x in by_request]) for tokens, run in rounds]
        return (torch.cat(results, 1) if len(results) > 1 else results[0]).float().flatten(0, 1)

    return scan


def _round(
    device: Device, blocks: Tensor, scale: float
) -> Callable[[Tensor, list[Tensor]], Tensor]:
    """Prepare calls for `blocks`, [requests, 1 + tokens]. Tensors are [requests, tokens, ...]."""

    def constant(values: float | list[int], dtype: torch.dtype) -> Tensor:
        return device.constant(f"{values} {dtype}", lambda: device.upload(np.array(values), dtype))

    blocks = blocks.contiguous()
    count, width = blocks.shape
    limits = [torch.iinfo(torch.int32).max] + [NULL_BLOCK] * (width - 1)
    is_real = blocks > constant(limits, torch.int32)
    lengths = blocks.new_full((count,), width)

    def after_idle_token(x: Tensor, idle: float) -> Tensor:
        wanted = is_real.view(count, width, *[1] * (x.dim() - 2))
        x = torch.cat((x[:, :1], x), 1) if width > 2 else x  # one token is broadcast
        return torch.where(wanted, x, constant(idle, x.dtype))

    def run(states: Tensor, tensors: list[Tensor]) -> Tensor:
        idle = 0.0, 0.0, 0.0, 0.5, -_TINY
        query, key, value, beta, log_decay = map(after_idle_token, tensors, idle)

        def call(rows: slice) -> Tensor:
            return torch_npu.npu_recurrent_gated_delta_rule(
                *(x[rows].flatten(0, 1) for x in (query, key, value)),
                states,
                beta=beta[rows].flatten(0, 1),
                scale=scale,
                actual_seq_lengths=lengths[rows],
                ssm_state_indices=blocks[rows].flatten(),
                g=log_decay[rows].flatten(0, 1),
            ).unflatten(0, (-1, width))[:, 1:]

        most = len(states) // width  # a call may have as many tokens as the cache has blocks
        results = [call(slice(first, first + most)) for first in range(0, count, most)]
        return torch.cat(results) if len(results) > 1 else results[0]

    return run


@CANDIDATES.offer(SCAN_PREFILL)
def _offer_prefill(device: Device, shape: MambaShape) -> list[Candidate[ScanKernel]]:
    usable = shape.delta_rule and _takes(shape, _MAX_PREFILL_HEADS, _MAX_PREFILL_SIZE)
    if not usable or shape.state_dtype != torch.bfloat16:
        return []
    return [Candidate("npu_chunk_gated_delta_rule", partial(_prefill, device))]


def _prefill(device: Device, batch: StateBatch) -> Scan:
    def prepare(run: StateBatch) -> Scan:
        lengths = device.upload(run.query_lens * _DECAY_STEPS, torch.int32)
        return partial(_scan_chunks, StateAccess(device, run), lengths)

    return joined([(tokens, prepare(run)) for tokens, run in bounded_runs(batch)])


def _scan_chunks(access: StateAccess, lengths: Tensor, inputs: ScanInputs) -> Tensor:
    def after_zeros(x: Tensor) -> Tensor:
        spread = x.new_zeros((len(x), _DECAY_STEPS, *x.shape[1:]), dtype=torch.bfloat16)
        spread[:, -1] = x
        return spread.flatten(0, 1)

    def repeated(x: Tensor) -> Tensor:
        return x[:, None].expand(-1, _DECAY_STEPS, -1).contiguous().flatten(0, 1)

    assert inputs.beta is not None
    scanned, states = torch_npu.npu_chunk_gated_delta_rule(
        *map(after_zeros, (inputs.query, inputs.key, inputs.value)),
        beta=repeated(inputs.beta.bfloat16().clamp(*_BETA_RANGE)),
        initial_state=access.read(inputs.states),
        actual_seq_lengths=lengths,
        scale=1.0,
        g=repeated((inputs.log_decay / _DECAY_STEPS).clamp_(min=-1)),
    )
    access.write(inputs.states, states)
    return scanned[_DECAY_STEPS - 1 :: _DECAY_STEPS].float()
