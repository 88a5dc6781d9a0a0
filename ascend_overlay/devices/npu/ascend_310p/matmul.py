"""Offers the 310P's products for linear layers, whose weights it holds in NZ."""

from collections.abc import Callable
from functools import partial

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native.quantized import Int8Rows, Rows, by_token, unpacking
from ascend_overlay.devices.npu import quantized
from ascend_overlay.devices.npu.base import nz_matrix
from ascend_overlay.devices.npu.quantized import MATMUL, prepacker, quantize_by_token
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.linear import LINEAR, LinearKernel
from ascend_overlay.devices.ops.quantized import (
    DYNAMIC_LINEAR,
    INT4_LINEAR,
    STATIC_LINEAR,
    W4A16_LINEAR,
    QuantKernel,
)
from ascend_overlay.devices.shapes import GroupRowShape, RowShape

CANDIDATES = CandidateTable()

_QUANTIZE_ALIGNMENT = 32  # of npu_dynamic_quant's rows


@CANDIDATES.offer(LINEAR)
def _linear(device: Device, shape: RowShape) -> list[Candidate[LinearKernel]]:
    return [Candidate("nz_matmul", LinearKernel(nz_matrix, functional.linear))]


@CANDIDATES.offer(STATIC_LINEAR)
def _static(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    # This chip saturates, so there is no inf or NaN to carry past the rounding.
    return [Candidate(MATMUL, QuantKernel(prepacker(nz_matrix, encoded=True), quantized.static))]


def _apply_dynamic(quantize: Callable[[Rows], Int8Rows], x: Rows, matrix: QuantWeight) -> Tensor:
    # torch_npu documents no scale for each token on this chip, so that comes after.
    rows = quantize(x)
    assert rows.scale is not None
    out = torch_npu.npu_quant_matmul(
        rows.values, matrix.weight.T, matrix.scale, output_dtype=x.dtype
    )
    return out.mul_(rows.scale[:, None])


@CANDIDATES.offer(DYNAMIC_LINEAR)
def _dynamic(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    ways = {f"{MATMUL} (after npu_dynamic_quant)": quantize_by_token}
    ways = ({} if shape.width % _QUANTIZE_ALIGNMENT else ways) | {MATMUL: by_token}
    prepack = prepacker(nz_matrix, encoded=True)
    return [
        Candidate(name, QuantKernel(prepack, partial(_apply_dynamic, quantize)))
        for name, quantize in ways.items()
    ]


@CANDIDATES.offer(INT4_LINEAR)
def _int4(device: Device, shape: RowShape) -> list[Candidate[QuantKernel]]:
    # For a model that had no room to be widened while loading. The operator tiles the unpacked
    # weight itself, as no graph could hold an npu_format_cast.
    apply = partial(unpacking, partial(_apply_dynamic, by_token))
    return [Candidate(MATMUL, QuantKernel(prepacker(encoded=True), apply))]


@CANDIDATES.offer(W4A16_LINEAR)
def _w4a16(device: Device, shape: GroupRowShape) -> list[Candidate[QuantKernel]]:
    # Also for a model that had no room. A byte holds two outputs, which are neighbours here.
    def apply(x: Rows, matrix: QuantWeight) -> Tensor:
        halves = (matrix.weight << 4) >> 4, matrix.weight >> 4
        return quantized.by_group(x, matrix._replace(weight=torch.stack(halves, 2).flatten(1)))

    kernel = QuantKernel(partial(quantized.prepack_groups, shape), apply)
    return [Candidate(quantized.WEIGHT_ONLY_MATMUL, kernel)]


def compressed_linear(
    host: QuantWeight, index: Tensor, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Return the product with a W8A8SC weight, after copying it and its index to the card."""
    assert host.int_bias is not None
    host = prepacker(encoded=True)(host)._replace(int_bias=host.int_bias[None])
    matrix = host._replace(scale=host.scale.view(torch.uint64)[None]).to(device)
    index = index.to(device)

    def apply(x: Tensor) -> Tensor:
        return torch_npu.npu_matmul_compress_dequant(
            quantized.quantize(x, matrix).values,
            matrix.weight,
            index,
            matrix.int_bias,
            matrix.scale,
        )

    return apply
