"""Implements the products with int8 weights that every chip has."""

from collections.abc import Callable
from functools import partial

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native.quantized import propagate_non_finite
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.quantized import WEIGHT_ONLY_LINEAR, QuantKernel
from ascend_overlay.devices.shapes import RowShape

CANDIDATES = CandidateTable()
MATMUL = "npu_quant_matmul"


def prepacker(
    to_format: Callable[[Tensor], Tensor] = Tensor.detach, *, encoded: bool = False
) -> Callable[[QuantWeight], QuantWeight]:
    """Return a function that lays a weight out by `to_format`, with its scale `encoded` or not."""
    return partial(_prepack, to_format, encoded)


def _prepack(
    to_format: Callable[[Tensor], Tensor], encoded: bool, matrix: QuantWeight
) -> QuantWeight:
    scale = encode_scale(matrix.scale.cpu()).to(matrix.scale.device) if encoded else matrix.scale
    return matrix._replace(weight=to_format(matrix.weight), scale=scale)


def encode_scale(scale: Tensor) -> Tensor:
    """Put each float32's bits in the low half of an int64, as a float16 result needs them."""
    return scale.contiguous().view(torch.int32).long() & 0xFFFFFFFF


def quantize(x: Tensor, matrix: QuantWeight) -> Tensor:
    """Round `x` to int8 in the weight's fixed range of inputs."""
    # Dividing takes a float32 scale. Multiplying would round its reciprocal to 16 bits.
    assert matrix.input_offset is not None
    offset = matrix.input_offset.int()
    return torch_npu.npu_quantize(x.float(), matrix.input_scale, offset, torch.qint8, -1)


def static(x: Tensor, matrix: QuantWeight) -> Tensor:
    """Multiply by a weight whose inputs have a fixed range."""
    out = torch_npu.npu_quant_matmul(
        quantize(x, matrix),
        matrix.weight.T,
        matrix.scale,
        bias=matrix.int_bias,
        output_dtype=x.dtype,
    )
    return propagate_non_finite(x, out)


@CANDIDATES.offer(WEIGHT_ONLY_LINEAR)
def _weight_only(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    def prepack(matrix: QuantWeight) -> QuantWeight:
        return matrix._replace(scale=matrix.scale.to(shape.dtype))

    def apply(x: Tensor, matrix: QuantWeight) -> Tensor:
        return torch_npu.npu_weight_quant_batchmatmul(x, matrix.weight.T, matrix.scale)

    return [Candidate("npu_weight_quant_batchmatmul", QuantKernel(prepack, apply))]
