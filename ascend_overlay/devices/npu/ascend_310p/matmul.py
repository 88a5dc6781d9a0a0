"""Offers the 310P's products for linear layers and experts, whose weights it holds in NZ."""

from collections.abc import Callable
from functools import partial

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native.quantized import by_token, propagate_non_finite, unpacking
from ascend_overlay.devices.npu import moe, quantized
from ascend_overlay.devices.npu.base import TILE, nz_matrix, to_nz
from ascend_overlay.devices.npu.quantized import MATMUL, prepacker
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.linear import LINEAR, LinearKernel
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
_MAX_EXPERTS = 1024  # of the grouped matmul


@CANDIDATES.offer(LINEAR)
def _linear(device: Device, shape: RowShape) -> list[Candidate[LinearKernel]]:
    return [Candidate("nz_matmul", LinearKernel(nz_matrix, functional.linear))]


@CANDIDATES.offer(EXPERTS)
def _experts(device: Device, shape: MoEShape) -> list[Candidate[ExpertKernel]]:
    is_aligned = shape.hidden_size % TILE == shape.intermediate_size % TILE == 0
    if not is_aligned or shape.num_experts > _MAX_EXPERTS or shape.use_ep:
        return []
    return moe.expert_candidates(shape, to_nz, moe.CUMULATIVE)


@CANDIDATES.offer(STATIC_LINEAR)
def _static(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    return [Candidate(MATMUL, QuantKernel(prepacker(nz_matrix, encoded=True), quantized.static))]


def _apply_dynamic(x: Tensor, matrix: QuantWeight) -> Tensor:
    # Huawei documents no scale for each token on this chip, so that comes after.
    rounded, scale = by_token(x)
    out = torch_npu.npu_quant_matmul(rounded, matrix.weight.T, matrix.scale, output_dtype=x.dtype)
    return (out * scale).to(x.dtype)


@CANDIDATES.offer(DYNAMIC_LINEAR)
def _dynamic(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    return [Candidate(MATMUL, QuantKernel(prepacker(nz_matrix, encoded=True), _apply_dynamic))]


@CANDIDATES.offer(INT4_LINEAR)
def _int4(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    # The operator tiles the unpacked weight itself. No graph could hold an npu_format_cast.
    kernel = QuantKernel(prepacker(encoded=True), partial(unpacking, _apply_dynamic))
    return [Candidate(MATMUL, kernel)]


@CANDIDATES.offer(DYNAMIC_EXPERTS)
def _dynamic_experts(device: Device, shape: RowShape) -> list[Candidate[GroupedQuantKernel]]:
    def apply(stacked: QuantWeight, rows: Tensor, ends: Tensor) -> Tensor:
        return torch_npu.npu_quant_grouped_matmul_dequant(
            rows, stacked.weight, stacked.scale, ends, quant_mode="pertoken"
        )

    kernel = GroupedQuantKernel(prepacker(to_nz), apply)
    return [Candidate("npu_quant_grouped_matmul_dequant", kernel)]


def compressed_linear(
    host: QuantWeight, index: Tensor, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Return the product with a W8A8SC weight, after copying it and its index to the card."""
    assert host.int_bias is not None
    scale = quantized.encode_scale(host.scale).view(torch.uint64)
    matrix = host._replace(scale=scale[None], int_bias=host.int_bias[None]).to(device)
    index = index.to(device)

    def apply(x: Tensor) -> Tensor:
        out = torch_npu.npu_matmul_compress_dequant(
            quantized.quantize(x, matrix), matrix.weight, index, matrix.int_bias, matrix.scale
        )
        return propagate_non_finite(x, out)

    return apply
