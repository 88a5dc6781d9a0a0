"""Offers the norm, activations and rotary embeddings that only the A2 and A3 have."""

import torch_npu
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.activation import GATED_ACTIVATION, GatedShape, SwiGLUKernel
from ascend_overlay.devices.ops.mrope import MROPE, MRopeKernel, RopeShape, Rotate
from ascend_overlay.devices.ops.norm import GEMMA_RMS_NORM, GemmaNorm, GemmaNormKernel
from ascend_overlay.devices.ops.rotary import ROTARY, RotaryKernel
from ascend_overlay.devices.shapes import AttentionShape, RowShape

CANDIDATES = CandidateTable()
_MROPE_ALIGNMENT = 32
_MROPE_SECTIONS = {(), (8, 12, 12), (11, 11, 10), (16, 24, 24), (24, 20, 20)}
_MAX_ROTARY_HEADS, _MAX_ROTARY_SIZE = 999, 894


@CANDIDATES.offer(GEMMA_RMS_NORM)
def _gemma_rms_norm(device: Device, shape: RowShape) -> list[Candidate[GemmaNormKernel]]:
    def bind(weight: Tensor, epsilon: float) -> GemmaNorm:
        return GemmaNorm.adding_apart(lambda x: torch_npu.npu_gemma_rms_norm(x, weight, epsilon)[0])

    return [Candidate("npu_gemma_rms_norm", bind)]


@CANDIDATES.offer(GATED_ACTIVATION)
def _gated_activation(device: Device, shape: GatedShape) -> list[Candidate[SwiGLUKernel]]:
    function, limit, alpha, beta, interleaved = shape.activation

    def clamped(x: Tensor) -> Tensor:
        return torch_npu.npu_clipped_swiglu(
            x, alpha=alpha, limit=limit, bias=beta, interleaved=interleaved
        )

    # Not npu_gelu_mul, which takes rows of at most 1,024.
    def geglu(x: Tensor) -> Tensor:
        approximate = int(function == "gelu_tanh")
        return torch_npu.npu_geglu(x, approximate=approximate, activate_left=True)[0]

    if limit is not None:
        return [Candidate("npu_clipped_swiglu", clamped)]
    return [Candidate("npu_geglu", geglu)] if function.startswith("gelu") else []


@CANDIDATES.offer(ROTARY)
def _rotary(device: Device, shape: AttentionShape) -> list[Candidate[RotaryKernel]]:
    def kernel(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
        return torch_npu.npu_rotary_mul(query, cos, sin), torch_npu.npu_rotary_mul(key, cos, sin)

    usable = shape.num_heads <= _MAX_ROTARY_HEADS and shape.head_size <= _MAX_ROTARY_SIZE
    return [Candidate("npu_rotary_mul", kernel)] if usable else []


@CANDIDATES.offer(MROPE)
def _mrope(device: Device, shape: RopeShape) -> list[Candidate[MRopeKernel]]:
    def prepare(positions: Tensor, cos_sin_cache: Tensor) -> Rotate:
        positions = positions.long().contiguous()  # CANN's operator lists no other dtype
        return lambda query, key: torch_npu.npu_mrope(
            positions,
            query,
            key,
            cos_sin_cache,
            shape.head_size,
            mrope_section=list(shape.sections or (0, 0, 0)),
            rotary_mode="half" if shape.is_neox else "interleaved",
            cache_mode="interleave" if shape.interleaved else "default",
        )

    is_aligned = shape.head_size % _MROPE_ALIGNMENT == shape.rotary_dim % _MROPE_ALIGNMENT == 0
    usable = is_aligned and shape.sections in _MROPE_SECTIONS
    return [Candidate("npu_mrope", prepare)] if usable else []
