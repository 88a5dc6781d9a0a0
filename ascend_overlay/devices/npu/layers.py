"""Offers torch_npu's kernels for the layers around attention, on every chip."""

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.activation import SWIGLU, SwiGLUKernel
from ascend_overlay.devices.ops.norm import ADD_RMS_NORM, RMS_NORM, AddRMSNormKernel, RMSNormKernel
from ascend_overlay.devices.ops.rotary import ROTARY, RotaryKernel
from ascend_overlay.devices.ops.row_max_abs import ROW_MAX_ABS, RowMaxAbsKernel
from ascend_overlay.devices.shapes import AttentionShape, RowShape

CANDIDATES = CandidateTable()
SWIGLU_ALIGNMENT = 32
_MIN_NORM_BYTES = 32
_ROTARY_HEAD_SIZES = (64, 128)


def _norm_takes(shape: RowShape) -> bool:
    return shape.width * shape.dtype.itemsize >= _MIN_NORM_BYTES


@CANDIDATES.offer(RMS_NORM)
def _rms_norm(device: Device, shape: RowShape) -> list[Candidate[RMSNormKernel]]:
    def kernel(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return torch_npu.npu_rms_norm(x, weight, epsilon)[0]

    return [Candidate("npu_rms_norm", kernel)] if _norm_takes(shape) else []


@CANDIDATES.offer(ADD_RMS_NORM)
def _add_rms_norm(device: Device, shape: RowShape) -> list[Candidate[AddRMSNormKernel]]:
    def kernel(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Pair:
        normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
        return normed, total

    return [Candidate("npu_add_rms_norm", kernel)] if _norm_takes(shape) else []


def npu_swiglu(x: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(x)  # looked up in the call, so that its absence fails the trial


@CANDIDATES.offer(SWIGLU)
def _swiglu(device: Device, shape: RowShape) -> list[Candidate[SwiGLUKernel]]:
    return [] if shape.width % SWIGLU_ALIGNMENT else [Candidate("npu_swiglu", npu_swiglu)]


@CANDIDATES.offer(ROTARY)
def _rotary(device: Device, shape: AttentionShape) -> list[Candidate[RotaryKernel]]:
    # Not _npu_rotary_embedding: it keeps the first cos/sin table that it sees for good.
    def kernel(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
        query, key = query.contiguous(), key.contiguous()
        cos, sin = (x.contiguous()[None, :, None] for x in (cos, sin))
        torch_npu.npu_apply_rotary_pos_emb(query[None], key[None], cos, sin)
        return query, key

    usable = shape.head_size in _ROTARY_HEAD_SIZES
    return [Candidate("npu_apply_rotary_pos_emb", kernel)] if usable else []


@CANDIDATES.offer(ROW_MAX_ABS)
def _row_max_abs(device: Device, shape: RowShape) -> list[Candidate[RowMaxAbsKernel]]:
    def kernel(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, torch.inf, dim=-1, keepdim=True)

    return [Candidate("linalg_vector_norm", kernel)]
