"""The A2's and A3's decode step for gated delta layers."""

from functools import partial

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.batch import StateBatch
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Candidate, Scan, ScanInputs
from ascend_overlay.devices.shapes import ModelShape

_MAX_SIZE = 256  # of a head, and of the number of heads


def recurrent_candidates(device: Device, shape: ModelShape) -> dict[str, list[Candidate]]:
    layer = shape.recurrent
    if not layer or not layer.delta_rule or {shape.dtype, layer.state_dtype} != {torch.bfloat16}:
        return {}
    if max(layer.value_heads, layer.key_size, layer.value_size) > _MAX_SIZE:
        return {}
    return {"scan_decode": [Candidate("npu_recurrent_gated_delta_rule", partial(_decode, device))]}


def _decode(device: Device, batch: StateBatch) -> Scan:
    lengths, blocks = (device.upload(x, torch.int32) for x in (batch.query_lens, batch.blocks))

    def scan(inputs: ScanInputs) -> Tensor:
        assert inputs.beta is not None
        query, key, value, beta = (x.bfloat16().contiguous() for x in (*inputs[:3], inputs.beta))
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
