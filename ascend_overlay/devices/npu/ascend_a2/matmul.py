"""Offers the A2's and A3's kernels for quantized linear layers, and for the norms before them."""

from functools import partial

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native.moe import Groups
from ascend_overlay.devices.native.quantized import (
    Int8Rows,
    Rows,
    propagate_non_finite,
    unpacking,
)
from ascend_overlay.devices.npu import quantized
from ascend_overlay.devices.npu.ascend_a2 import int4
from ascend_overlay.devices.npu.moe import GROUPED_MATMUL
from ascend_overlay.devices.npu.quantized import MATMUL, prepacker, quantize_by_token
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.quantized import (
    DYNAMIC_LINEAR,
    INT4_LINEAR,
    STATIC_LINEAR,
    W4A16_LINEAR,
    QuantKernel,
)
from ascend_overlay.devices.ops.quantized_norm import (
    DYNAMIC_QUANT_NORM,
    NormWeights,
    QuantNormKernel,
    QuantNormShape,
)
from ascend_overlay.devices.shapes import GroupRowShape, RowShape
from ascend_overlay.math_utils import round_up

CANDIDATES = CandidateTable()
_MAX_INT4_INPUTS = 29575


@CANDIDATES.offer(STATIC_LINEAR)
def _static(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    def apply(x: Rows, matrix: QuantWeight) -> Tensor:
        return propagate_non_finite(x, quantized.static(x, matrix))

    return [Candidate(MATMUL, QuantKernel(prepacker(encoded=shape.dtype == torch.float16), apply))]


def _apply_dynamic(x: Rows, matrix: QuantWeight) -> Tensor:
    rows = quantize_by_token(x)
    return torch_npu.npu_quant_matmul(
        rows.values, matrix.weight.T, matrix.scale, pertoken_scale=rows.scale, output_dtype=x.dtype
    )


@CANDIDATES.offer(DYNAMIC_LINEAR)
def _dynamic(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    return [Candidate(MATMUL, QuantKernel(prepacker(), _apply_dynamic))]


def _prepack_int4(by_group: bool, matrix: QuantWeight) -> int4.PackedWeight:
    """Pad the outputs to whole int32s and any groups of inputs to whole ones, and pack."""
    num_outputs, num_inputs = len(matrix.scale), matrix.weight.shape[1]
    more_inputs = -num_inputs % int4.GROUP_SIZE if by_group else 0
    more_outputs = -num_outputs % int4.PER_INT32
    weight = functional.pad(matrix.weight.cpu(), (0, more_inputs, 0, more_outputs // 2))
    scale = functional.pad(matrix.scale.cpu(), (0, more_outputs))
    padded = QuantWeight(weight, scale) if by_group else QuantWeight(weight[None], scale[None])
    packed = int4.pack(padded.to(matrix.weight.device), by_group=by_group)
    return packed._replace(num_outputs=num_outputs)


def _apply_int4_as_one_expert(x: Rows, packed: int4.PackedWeight) -> Tensor:
    rows = quantize_by_token(x)
    count = torch.full((1,), len(rows.values), dtype=torch.int64, device=rows.values.device)
    out = int4.grouped_product(packed, rows, Groups(count, cumulative=False))
    return out[:, : packed.num_outputs].contiguous()


def _apply_int4(x: Rows, packed: int4.PackedWeight) -> Tensor:
    rows = quantize_by_token(x)
    assert rows.scale is not None
    more_inputs = len(packed.weight) - rows.values.shape[1]
    out = torch_npu.npu_quant_matmul(
        functional.pad(rows.values, (0, more_inputs)) if more_inputs else rows.values,
        packed.weight,
        packed.scale,
        offset=packed.correction,
        pertoken_scale=rows.scale[:, None],
        output_dtype=x.dtype,
        group_sizes=[0, 0, int4.GROUP_SIZE],
    )
    return out[:, : packed.num_outputs].contiguous()


@CANDIDATES.offer(INT4_LINEAR)
def _int4(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    candidates: list[Candidate[QuantKernel]] = []
    # The grouped matmul comes first, as the other's scale for each group adds 6% to a weight.
    if shape.width <= int4.MAX_GROUPED_INPUTS:
        kernel = QuantKernel(partial(_prepack_int4, False), _apply_int4_as_one_expert)
        candidates.append(Candidate(f"{GROUPED_MATMUL} (packed int4)", kernel, documented=False))
    if round_up(shape.width, int4.GROUP_SIZE) <= _MAX_INT4_INPUTS:
        kernel = QuantKernel(partial(_prepack_int4, True), _apply_int4)
        candidates.append(Candidate(f"{MATMUL} (packed int4)", kernel))
    unpacked = QuantKernel(prepacker(), partial(unpacking, _apply_dynamic))
    return [*candidates, Candidate(MATMUL, unpacked)]


@CANDIDATES.offer(W4A16_LINEAR)
def _w4a16(device: Device, shape: GroupRowShape) -> list[Candidate[QuantKernel]]:
    def prepack(matrix: QuantWeight) -> tuple[QuantWeight, int]:
        assert matrix.offset is not None
        num_outputs = len(matrix.scale)
        more = -num_outputs % int4.PER_INT32
        fields = (matrix.weight, more // 2), (matrix.scale, more), (matrix.offset, more)
        weight, scale, offset = (functional.pad(x.cpu(), (0, 0, 0, rows)) for x, rows in fields)
        padded = quantized.prepack_groups(shape, QuantWeight(weight, scale, offset=offset))
        packed = padded._replace(weight=padded.weight.view(torch.int32))
        return packed.to(matrix.weight.device), num_outputs

    def apply(x: Rows, prepacked: tuple[QuantWeight, int]) -> Tensor:
        matrix, num_outputs = prepacked
        return quantized.by_group(x, matrix)[:, :num_outputs].contiguous()

    return [Candidate(f"{quantized.WEIGHT_ONLY_MATMUL} (packed int4)", QuantKernel(prepack, apply))]


@CANDIDATES.offer(DYNAMIC_QUANT_NORM)
def _dynamic_norm(device: Device, shape: QuantNormShape) -> list[Candidate[QuantNormKernel]]:
    def apply(norm: NormWeights, x: Tensor, residual: Tensor) -> tuple[Rows, Tensor]:
        values, _, total, scale, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
            x, residual, norm.weight, beta=norm.bias, epsilon=norm.epsilon
        )
        return Int8Rows(values, scale, x.dtype), total

    return [Candidate("npu_add_rms_norm_dynamic_quant", lambda norm: partial(apply, norm))]
