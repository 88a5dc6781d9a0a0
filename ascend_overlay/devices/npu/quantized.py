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
from ascend_overlay.devices.ops.quantized import WEIGHT_ONLY_LINEAR, QuantKernel
from ascend_overlay.devices.ops.quantized_norm import (
    STATIC_QUANT_NORM,
    NormWeights,
    QuantNorm,
    QuantNormKernel,
    QuantNormShape,
)
from ascend_overlay.devices.shapes import RowShape

CANDIDATES = CandidateTable()
MATMUL = "npu_quant_matmul"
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

    return [Candidate("npu_weight_quant_batchmatmul", QuantKernel(prepack, apply))]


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
