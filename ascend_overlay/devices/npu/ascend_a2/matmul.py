"""Offers the A2's and A3's products for quantized linear layers and for experts."""

from functools import partial

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native.quantized import unpacking
from ascend_overlay.devices.npu import moe, quantized
from ascend_overlay.devices.npu.quantized import MATMUL, prepacker
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.moe import EXPERTS, ExpertKernel
from ascend_overlay.devices.ops.quantized import (
    DYNAMIC_EXPERTS,
    DYNAMIC_LINEAR,
    INT4_LINEAR,
    STATIC_LINEAR,
    GroupedQuantKernel,
    QuantKernel,
)
from ascend_overlay.devices.shapes import MoEShape, RowShape

CANDIDATES = CandidateTable()


@CANDIDATES.offer(EXPERTS)
def _experts(device: Device, shape: MoEShape) -> list[Candidate[ExpertKernel]]:
    return moe.expert_candidates(shape, Tensor.detach, moe.COUNTS)


@CANDIDATES.offer(STATIC_LINEAR)
def _static(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    prepack = prepacker(encoded=shape.dtype == torch.float16)
    return [Candidate(MATMUL, QuantKernel(prepack, quantized.static))]


def _apply_dynamic(x: Tensor, matrix: QuantWeight) -> Tensor:
    rounded, scale = torch_npu.npu_dynamic_quant(x)
    return torch_npu.npu_quant_matmul(
        rounded, matrix.weight.T, matrix.scale, pertoken_scale=scale, output_dtype=x.dtype
    )


@CANDIDATES.offer(DYNAMIC_LINEAR)
def _dynamic(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    return [Candidate(MATMUL, QuantKernel(prepacker(), _apply_dynamic))]


@CANDIDATES.offer(INT4_LINEAR)
def _int4(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    return [Candidate(MATMUL, QuantKernel(prepacker(), partial(unpacking, _apply_dynamic)))]


@CANDIDATES.offer(DYNAMIC_EXPERTS)
def _dynamic_experts(device: Device, shape: RowShape) -> list[Candidate[GroupedQuantKernel]]:
    def apply(stacked: QuantWeight, rows: Tensor, ends: Tensor) -> Tensor:
        rounded, scale = torch_npu.npu_dynamic_quant(rows)
        return moe.grouped_matmul(
            rounded,
            stacked.weight,
            ends,
            scale=[stacked.scale],
            per_token_scale=[scale],
            output_dtype=rows.dtype,
        )

    prepack = prepacker(lambda weight: weight.mT.contiguous())
    return [Candidate("npu_grouped_matmul", GroupedQuantKernel(prepack, apply))]
