"""Offers the A2's and A3's decode step for gated delta layers."""

from functools import partial

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.batch import StateBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Scan, ScanInputs, ScanKernel
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.mamba import SCAN_DECODE
from ascend_overlay.devices.shapes import MambaShape

CANDIDATES = CandidateTable()
_MAX_SIZE = 256  # of a head, and of the number of heads


@CANDIDATES.offer(SCAN_DECODE)
def _offer_decode(device: Device, shape: MambaShape) -> list[Candidate[ScanKernel]]:
    if not shape.delta_rule or {shape.dtype, shape.state_dtype} != {torch.bfloat16}:
        return []
    if max(shape.value_heads, shape.key_size, shape.value_size) > _MAX_SIZE:
        return []
    return [Candidate("npu_recurrent_gated_delta_rule", partial(_decode, device))]


def _decode(device: Device, batch: StateBatch) -> Scan:
    lengths, blocks = (device.upload(x, torch.int32) for x in (batch.query_lens, batch.blocks))

    def scan(inputs: ScanInputs) -> Tensor:
        assert inputs.beta is not None
        tensors = inputs.query, inputs.key, inputs.value, inputs.beta
        query, key, value, beta = (x.bfloat16().contiguous() for x in tensors)
        return torch_npu.npu_recurrent_gated_delta_rule(
            query,
            key,
            value,
            inputs.states,
            beta=beta,
            scale=1.0,
            actual_seq_lengths=lengths,
            ssm_state_indices=blocks,
            g=inputs.log_decay.contiguous(),
        )

    return scan
