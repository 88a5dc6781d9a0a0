"""Offers torch_npu's kernels for the layers around attention, on every chip."""

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.npu.base import Npu
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.activation import SWIGLU, SwiGLUKernel
from ascend_overlay.devices.ops.norm import (
    ADD_RMS_NORM,
    GEMMA_RMS_NORM,
    RMS_NORM,
    AddRMSNormKernel,
    GemmaNorm,
    GemmaNormKernel,
    RMSNormKernel,
)
from ascend_overlay.devices.ops.rotary import ROTARY, RotaryKernel
from ascend_overlay.devices.ops.row_max_abs import ROW_MAX_ABS, RowMaxAbsKernel
from ascend_overlay.devices.shapes import AttentionShape, RowShape

CANDIDATES = CandidateTable()
SWIGLU_ALIGNMENT = 32
_MIN_NORM_BYTES = 32
_ROTARY_HEAD_SIZES = (64, 128)
_UNIFIED_BUFFER_BYTES = {"310p": 256 * 1024, "a2": 192 * 1024}  # of one vector unit


def _norm_takes(shape: RowShape) -> bool:
    return shape.width * shape.dtype.itemsize >= _MIN_NORM_BYTES


def _npu_rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch_npu.npu_rms_norm(x, weight, epsilon)[0]


def _npu_add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Pair:
    normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
    return normed, total


@CANDIDATES.offer(RMS_NORM)
def _rms_norm(device: Device, shape: RowShape) -> list[Candidate[RMSNormKernel]]:
    return [Candidate("npu_rms_norm", _npu_rms_norm)] if _norm_takes(shape) else []


@CANDIDATES.offer(ADD_RMS_NORM)
def _add_rms_norm(device: Device, shape: RowShape) -> list[Candidate[AddRMSNormKernel]]:
    return [Candidate("npu_add_rms_norm", _npu_add_rms_norm)] if _norm_takes(shape) else []


@CANDIDATES.offer(GEMMA_RMS_NORM)
def _gemma_rms_norm(device: Device, shape: RowShape) -> list[Candidate[GemmaNormKernel]]:
    def bind(weight: Tensor, epsilon: float) -> GemmaNorm:
        scale = weight + 1
        return GemmaNorm(
            lambda x: _npu_rms_norm(x, scale, epsilon),
            lambda x, residual: _npu_add_rms_norm(x, residual, scale, epsilon),
        )

    # In bfloat16, 1 + weight would lose any weight below 1 / 256. float16 keeps three bits more.
    usable = shape.dtype == torch.float16 and _norm_takes(shape)
    return [Candidate("npu_rms_norm+npu_add_rms_norm", bind)] if usable else []


def npu_swiglu(x: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(x)  # looked up in the call, so that its absence fails the trial


@CANDIDATES.offer(SWIGLU)
def _swiglu(device: Device, shape: RowShape) -> list[Candidate[SwiGLUKernel]]:
    return [] if shape.width % SWIGLU_ALIGNMENT else [Candidate("npu_swiglu", npu_swiglu)]


def _rotary_buffer_bytes(shape: AttentionShape) -> int:
    """Return the room that the operator needs for one token's heads, by Huawei's formula."""
    heads = shape.num_heads + shape.num_kv_heads
    if shape.dtype == torch.bfloat16:  # which it widens to float32
        return shape.head_size * (20 * heads + 16)
    return shape.head_size * shape.dtype.itemsize * (5 * heads + 4)


@CANDIDATES.offer(ROTARY)
def _rotary(device: Device, shape: AttentionShape) -> list[Candidate[RotaryKernel]]:
    # Not _npu_rotary_embedding: it keeps the first cos/sin table that it sees for good.
    def kernel(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
        query, key = query.contiguous(), key.contiguous()
        torch_npu.npu_apply_rotary_pos_emb(query, key, cos.contiguous(), sin.contiguous())
        return query, key

    assert isinstance(device, Npu)
    fits = _rotary_buffer_bytes(shape) <= _UNIFIED_BUFFER_BYTES[device.chip]
    usable = fits and shape.head_size in _ROTARY_HEAD_SIZES
    return [Candidate("npu_apply_rotary_pos_emb", kernel)] if usable else []


@CANDIDATES.offer(ROW_MAX_ABS)
def _row_max_abs(device: Device, shape: RowShape) -> list[Candidate[RowMaxAbsKernel]]:
    def kernel(x: Tensor) -> Tensor:
        return torch.linalg.vector_norm(x, torch.inf, dim=-1, keepdim=True)

    return [Candidate("linalg_vector_norm", kernel)]
