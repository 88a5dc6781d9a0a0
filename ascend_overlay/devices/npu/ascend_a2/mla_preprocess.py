"""Offers the A2's and A3's operators for what comes before MLA's attention."""

from functools import partial

import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Pair, QuantWeight
from ascend_overlay.devices.mla import (
    Angles,
    ByHeadKernel,
    Destination,
    Norm,
    PrologKernel,
    PrologShape,
    PrologWeights,
    Queries,
    RotateKernel,
    WriteKernel,
)
from ascend_overlay.devices.mla_cache import CacheOrder
from ascend_overlay.devices.npu.base import TILE, to_nz
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops import mla_preprocess as ops
from ascend_overlay.devices.shapes import MLAShape

CANDIDATES = CandidateTable()
HEAD_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)  # that the chip's operators for MLA take
_HIDDEN_SIZES = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)
_QUERY_RANKS = (1536, 2048)
_NOPE_SIZES = (128, 192)
_MAX_ROW = 65535  # values of one token, in a product that takes tokens first
_SWAPPED = (1, 0, 2)
_ALL_INT8 = 2  # a weight_quant_mode


@CANDIDATES.offer(ops.MLA_BY_HEAD)
def _offer_by_head(device: Device, shape: MLAShape) -> list[Candidate[ByHeadKernel]]:
    if any(size % TILE for size in (shape.nope_size, shape.rank, shape.value_size)):
        return []
    return [Candidate("npu_transpose_batchmatmul", _by_head)]


@CANDIDATES.offer(ops.MLA_ROTATE)
def _offer_rotate(device: Device, shape: MLAShape) -> list[Candidate[RotateKernel]]:
    usable = CacheOrder.of(device, shape).in_halves
    return [Candidate("npu_interleave_rope", _rotate)] if usable else []


@CANDIDATES.offer(ops.MLA_WRITE)
def _offer_write(device: Device, shape: MLAShape) -> list[Candidate[WriteKernel]]:
    usable = CacheOrder.of(device, shape).in_halves
    return [Candidate("npu_kv_rmsnorm_rope_cache", _write)] if usable else []


@CANDIDATES.offer(ops.MLA_PROLOG)
def _offer_prolog(device: Device, shape: PrologShape) -> list[Candidate[PrologKernel]]:
    mla = shape.mla
    if not (
        CacheOrder.of(device, mla).in_halves
        and shape.dtype == torch.bfloat16
        and shape.hidden_size in _HIDDEN_SIZES
        and shape.query_rank in _QUERY_RANKS
        and mla.nope_size in _NOPE_SIZES
        and mla.num_heads in HEAD_COUNTS
    ):
        return []
    kernel = PrologKernel(_prepack, _linear, partial(_prolog, shape))
    return [Candidate("npu_mla_prolog_v3" + " (int8)" * shape.int8, kernel)]


def _by_head(x: Tensor, weight: Tensor) -> Tensor:
    if x.shape[1] * x.shape[2] > _MAX_ROW:
        return torch_npu.npu_transpose_batchmatmul(x.transpose(0, 1), weight, perm_y=_SWAPPED)
    return torch_npu.npu_transpose_batchmatmul(x, weight, perm_x1=_SWAPPED, perm_y=_SWAPPED)


def _rotate(x: Tensor, angles: Angles) -> Tensor:
    cos, sin = (each[:, None, None] for each in angles)
    return torch_npu.npu_interleave_rope(x.contiguous()[:, :, None], cos, sin)[:, :, 0]


def _write(kv: Tensor, norm: Norm, to: Destination) -> Pair:
    latents, rotated = to.cache
    _, _, key_rope, latent = torch_npu.npu_kv_rmsnorm_rope_cache(
        kv.contiguous()[None, None],
        norm.weight,
        to.angles.cos[None, None],
        to.angles.sin[None, None],
        to.slots.skipping_padding,  # no slot may be named twice
        rotated,
        latents,
        epsilon=norm.epsilon,
        cache_mode="PA",
        is_output_kv=True,
    )
    return latent[0, 0], key_rope[0, 0, :, None]


def _prepack(matrix: QuantWeight) -> QuantWeight:
    """Tile the matrix as [inputs, outputs], and keep its own shape as a view of that."""
    torch_npu.npu.config.allow_internal_format = True  # off by default on these chips
    return matrix._replace(weight=to_nz(matrix.weight.T.contiguous()).T)


def _linear(x: Tensor, matrix: QuantWeight) -> Tensor:
    if matrix.weight.dtype == x.dtype:
        return functional.linear(x, matrix.weight)
    rounded, scale = torch_npu.npu_dynamic_quant(x)
    return torch_npu.npu_quant_matmul(
        rounded, matrix.weight.T, matrix.scale, pertoken_scale=scale, output_dtype=x.dtype
    )


def _prolog(shape: PrologShape, x: Tensor, weights: PrologWeights, to: Destination) -> Queries:
    quantized = {}
    if shape.int8:
        x, scale = torch_npu.npu_dynamic_quant(x)
        quantized = {
            "weight_quant_mode": _ALL_INT8,
            "dequant_scale_x": scale[:, None],
            "dequant_scale_w_dq": weights.query_down.scale[None],
            "dequant_scale_w_uq_qr": weights.query_up.scale[None],
            "dequant_scale_w_dkv_kr": weights.kv_down.scale[None],
        }
    absorbed, rotated, _, latent, latent_scale = torch_npu.npu_mla_prolog_v3(
        x.contiguous(),
        weights.query_down.weight.T,
        weights.query_up.weight.T,
        weights.key_up,
        weights.kv_down.weight.T,
        weights.query_norm.weight,
        weights.kv_norm.weight,
        to.angles.sin,
        to.angles.cos,
        to.cache[0],
        to.cache[1],
        cache_index=to.slots.index,
        rmsnorm_epsilon_cq=weights.query_norm.epsilon,
        rmsnorm_epsilon_ckv=weights.kv_norm.epsilon,
        cache_mode="PA_BSND",
        query_norm_flag=bool(shape.mla.top_k),
        **quantized,
    )
    if not shape.mla.top_k:
        return Queries(absorbed, rotated, latent=None)
    if shape.int8:
        latent = (latent * latent_scale).to(shape.dtype)
    return Queries(absorbed, rotated, latent)
