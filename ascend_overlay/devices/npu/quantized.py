"""Implements the roundings to int8, and the products with int8 weights, that every chip has."""

from collections.abc import Callable
from functools import partial

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native.quantized import Int8Rows, Rows, in_floats
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.quantized import (
    W8A16_BY_GROUP_LINEAR,
    WEIGHT_ONLY_LINEAR,
    QuantKernel,
)
from ascend_overlay.devices.ops.quantized_norm import (
    STATIC_QUANT_NORM,
    NormWeights,
    QuantNorm,
    QuantNormKernel,
    QuantNormShape,
)
from ascend_overlay.devices.shapes import GroupRowShape, RowShape

CANDIDATES = CandidateTable()
MATMUL, WEIGHT_ONLY_MATMUL = "npu_quant_matmul", "npu_weight_quant_batchmatmul"
_MIN_NORM_WIDTH = 32  # on the 310P


def prepacker(
    to_format: Callable[[Tensor], Tensor] = Tensor.detach, *, encoded: bool = False
) -> Callable[[QuantWeight], QuantWeight]:
    """Return a function that lays a weight out by `to_format`, with its scale `encoded` or not."""
    return partial(_prepack, to_format, encoded)


def _prepack(
    to_format: Callable[[Tensor], Tensor], encoded: bool, matrix: QuantWeight
) -> QuantWeight:
    return matrix._replace(
        weight=to_format(matrix.weight),
        scale=encode_scale(matrix.scale) if encoded else matrix.scale,
        input_offset=None if matrix.input_offset is None else matrix.input_offset.int(),
    )


def encode_scale(scale: Tensor) -> Tensor:
    """Put each float32's bits in the low half of an int64, as a float16 result needs them."""
    return (scale.cpu().contiguous().view(torch.int32).long() & 0xFFFFFFFF).to(scale.device)


def quantize(x: Rows, matrix: QuantWeight) -> Int8Rows:
    """Round `x` to int8 in a prepacked weight's fixed range of inputs, unless a norm has."""
    if isinstance(x, Int8Rows):
        return x
    # Dividing takes a float32 scale, and so float32 inputs. Multiplying would round the scale's
    # reciprocal to 16 bits.
    scale, offset = matrix.input_scale, matrix.input_offset
    values = torch_npu.npu_quantize(x.float(), scale, offset, torch.qint8, -1)
    return Int8Rows(values, None, x.dtype, source=x)


def quantize_by_token(x: Rows) -> Int8Rows:
    """Round each row to int8 in a range of its own, unless the operator before has."""
    if isinstance(x, Int8Rows):
        return x
    values, scale = torch_npu.npu_dynamic_quant(x)
    return Int8Rows(values, scale, x.dtype)


def static(x: Rows, matrix: QuantWeight) -> Tensor:
    """Multiply by a weight whose inputs have a fixed range."""
    return torch_npu.npu_quant_matmul(
        quantize(x, matrix).values,
        matrix.weight.T,
        matrix.scale,
        bias=matrix.int_bias,
        output_dtype=x.dtype,
    )


@CANDIDATES.offer(WEIGHT_ONLY_LINEAR)
def _weight_only(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    def prepack(matrix: QuantWeight) -> QuantWeight:
        return matrix._replace(scale=matrix.scale.to(shape.dtype))

    def apply(x: Rows, matrix: QuantWeight) -> Tensor:
        return torch_npu.npu_weight_quant_batchmatmul(in_floats(x), matrix.weight.T, matrix.scale)

    return [Candidate(WEIGHT_ONLY_MATMUL, QuantKernel(prepack, apply))]


def inputs_first(dtype: torch.dtype, matrix: QuantWeight) -> QuantWeight:
    """Transpose a weight that has groups, and its ranges, as Huawei advises for those."""
    assert matrix.offset is not None
    scale, offset = (each.to(dtype).mT.contiguous() for each in (matrix.scale, matrix.offset))
    return QuantWeight(matrix.weight.mT.contiguous(), scale, offset=offset)


def prepack_groups(shape: GroupRowShape, matrix: QuantWeight) -> QuantWeight:
    """Lay a linear layer's weight out. The chips agree on the shape of a lone group only in 1-D."""
    matrix = inputs_first(shape.dtype, matrix)
    assert matrix.offset is not None
    return matrix._replace(scale=matrix.scale.squeeze(0), offset=matrix.offset.squeeze(0))


def by_group(x: Rows, matrix: QuantWeight) -> Tensor:
    """Multiply floats by a weight that `prepack_groups` has laid out."""
    num_groups = len(matrix.scale) if matrix.scale.dim() > 1 else 1
    return torch_npu.npu_weight_quant_batchmatmul(
        in_floats(x),
        matrix.weight,
        matrix.scale,
        matrix.offset,
        antiquant_group_size=len(matrix.weight) // num_groups if num_groups > 1 else 0,
    )


@CANDIDATES.offer(W8A16_BY_GROUP_LINEAR)
def _w8a16_by_group(device: Device, shape: GroupRowShape) -> list[Candidate[QuantKernel]]:
    kernel = QuantKernel(partial(prepack_groups, shape), by_group)
    return [Candidate(WEIGHT_ONLY_MATMUL, kernel)]


@CANDIDATES.offer(STATIC_QUANT_NORM)
def _static_norm(device: Device, shape: QuantNormShape) -> list[Candidate[QuantNormKernel]]:
    def kernel(norm: NormWeights) -> QuantNorm:
        assert norm.input_range is not None
        is_bfloat16 = shape.dtype == torch.bfloat16
        dtypes = (shape.dtype, shape.dtype) if is_bfloat16 else (torch.float32, torch.int32)
        scale, offset = (
            each.to(dtype).repeat(shape.width)
            for each, dtype in zip(norm.input_range, dtypes, strict=True)
        )

        def apply(x: Tensor, residual: Tensor) -> tuple[Rows, Tensor]:
            values, _, total = torch_npu.npu_add_rms_norm_quant(
                x, residual, norm.weight, scale, offset, beta=norm.bias, epsilon=norm.epsilon
            )
            return Int8Rows(values, None, x.dtype, source=total), total

        return apply

    return [Candidate("npu_add_rms_norm_quant", kernel)] if shape.width >= _MIN_NORM_WIDTH else []
