"""torch_npu's products with int8 weights."""

from collections.abc import Callable
from functools import partial

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.kernels import Candidate, QuantKernel, QuantWeight
from ascend_overlay.devices.native import quantized as plain
from ascend_overlay.devices.npu.base import nz_matrix, to_nz
from ascend_overlay.devices.npu.moe import grouped_matmul
from ascend_overlay.devices.shapes import Scheme

_MATMUL = "npu_quant_matmul"


def candidates_310p() -> dict[str, list[Candidate]]:
    nz = partial(_prepare, nz_matrix, encoded=True)
    packed = partial(_prepare, Tensor.detach, encoded=True)
    experts = QuantKernel(partial(_prepare, to_nz, encoded=False), _experts_310p)
    return {
        Scheme.STATIC: [Candidate(_MATMUL, QuantKernel(nz, _static))],
        Scheme.DYNAMIC: [Candidate(_MATMUL, QuantKernel(nz, _dynamic_310p))],
        # The operator tiles the unpacked weight itself. No graph could hold an npu_format_cast.
        Scheme.INT4: [
            Candidate(_MATMUL, QuantKernel(packed, partial(plain.unpacking, _dynamic_310p)))
        ],
        Scheme.WEIGHT_ONLY: [_weight_only_candidate(torch.float16)],
        Scheme.DYNAMIC_EXPERTS: [Candidate("npu_quant_grouped_matmul_dequant", experts)],
    }


def candidates_a2(dtype: torch.dtype) -> dict[str, list[Candidate]]:
    static = partial(_prepare, Tensor.detach, encoded=dtype == torch.float16)
    same = partial(_prepare, Tensor.detach, encoded=False)
    experts = QuantKernel(
        partial(_prepare, lambda w: w.mT.contiguous(), encoded=False), _experts_a2
    )
    return {
        Scheme.STATIC: [Candidate(_MATMUL, QuantKernel(static, _static))],
        Scheme.DYNAMIC: [Candidate(_MATMUL, QuantKernel(same, _dynamic_a2))],
        Scheme.INT4: [Candidate(_MATMUL, QuantKernel(same, partial(plain.unpacking, _dynamic_a2)))],
        Scheme.WEIGHT_ONLY: [_weight_only_candidate(dtype)],
        Scheme.DYNAMIC_EXPERTS: [Candidate("npu_grouped_matmul", experts)],
    }


def compressed_linear(
    host: QuantWeight, index: Tensor, device: torch.device
) -> Callable[[Tensor], Tensor]:
    assert host.int_bias is not None
    host = host._replace(
        scale=_encode(host.scale).view(torch.uint64)[None], int_bias=host.int_bias[None]
    )
    matrix, index = host.to(device), index.to(device)

    def apply(x: Tensor) -> Tensor:
        tensors = matrix.weight, index, matrix.int_bias, matrix.scale
        return plain.propagate_non_finite(
            x, torch_npu.npu_matmul_compress_dequant(_quantize(x, matrix), *tensors)
        )

    return apply


def _prepare(
    prepack: Callable[[Tensor], Tensor], matrix: QuantWeight, *, encoded: bool
) -> QuantWeight:
    scale = _encode(matrix.scale.cpu()).to(matrix.scale.device) if encoded else matrix.scale
    return matrix._replace(weight=prepack(matrix.weight), scale=scale)


def _encode(scale: Tensor) -> Tensor:
    """For a float16 result the card wants each float32's bits in the low half of an int64."""
    return scale.contiguous().view(torch.int32).long() & 0xFFFFFFFF


def _quantize(x: Tensor, matrix: QuantWeight) -> Tensor:
    # Dividing takes a float32 scale. Multiplying would round its reciprocal to 16 bits.
    assert matrix.input_offset is not None
    offset = matrix.input_offset.int()
    return torch_npu.npu_quantize(x.float(), matrix.input_scale, offset, torch.qint8, -1)


def _static(x: Tensor, matrix: QuantWeight) -> Tensor:
    out = torch_npu.npu_quant_matmul(
        _quantize(x, matrix),
        matrix.weight.T,
        matrix.scale,
        bias=matrix.int_bias,
        output_dtype=x.dtype,
    )
    return plain.propagate_non_finite(x, out)


def _dynamic_310p(x: Tensor, matrix: QuantWeight) -> Tensor:
    # Huawei documents no scale for each token on this chip, so that comes after.
    rounded, step = plain.by_token(x)
    out = torch_npu.npu_quant_matmul(rounded, matrix.weight.T, matrix.scale, output_dtype=x.dtype)
    return (out * step).to(x.dtype)


def _dynamic_a2(x: Tensor, matrix: QuantWeight) -> Tensor:
    rounded, step = torch_npu.npu_dynamic_quant(x)
    return torch_npu.npu_quant_matmul(
        rounded, matrix.weight.T, matrix.scale, pertoken_scale=step, output_dtype=x.dtype
    )


def _weight_only_candidate(dtype: torch.dtype) -> Candidate:
    def prepare(matrix: QuantWeight) -> QuantWeight:
        return matrix._replace(scale=matrix.scale.to(dtype))

    def apply(x: Tensor, matrix: QuantWeight) -> Tensor:
        return torch_npu.npu_weight_quant_batchmatmul(x, matrix.weight.T, matrix.scale)

    return Candidate("npu_weight_quant_batchmatmul", QuantKernel(prepare, apply))


def _experts_310p(matrices: QuantWeight, rows: Tensor, ends: Tensor) -> Tensor:
    return torch_npu.npu_quant_grouped_matmul_dequant(
        rows, matrices.weight, matrices.scale, ends, quant_mode="pertoken"
    )


def _experts_a2(matrices: QuantWeight, rows: Tensor, ends: Tensor) -> Tensor:
    rounded, step = torch_npu.npu_dynamic_quant(rows)
    return grouped_matmul(
        rounded,
        matrices.weight,
        ends,
        scale=[matrices.scale],
        per_token_scale=[step],
        output_dtype=rows.dtype,
    )
