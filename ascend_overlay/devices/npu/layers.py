"""torch_npu's kernels for the layers around attention."""

import torch
import torch_npu
from torch import Tensor

from ascend_overlay.devices.kernels import Candidate, Pair
from ascend_overlay.devices.native import layers as plain
from ascend_overlay.devices.shapes import ModelShape

# A model's other layers may not fit where its main ones do, so each call checks again.
_SWIGLU_ALIGNMENT = 32
_ROTARY_HEAD_SIZES = (64, 128)


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch_npu.npu_rms_norm(x, weight, epsilon)[0]


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Pair:
    normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
    return normed, total


def swiglu(x: Tensor) -> Tensor:
    return plain.swiglu(x) if x.shape[-1] % _SWIGLU_ALIGNMENT else torch_npu.npu_swiglu(x)


def _rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    if query.shape[-1] not in _ROTARY_HEAD_SIZES:
        return plain.rotary(query, key, cos, sin)
    # Not _npu_rotary_embedding: it keeps the first cos/sin table that it sees for good.
    query, key = query.contiguous(), key.contiguous()
    cos, sin = (x.contiguous()[None, :, None] for x in (cos, sin))
    torch_npu.npu_apply_rotary_pos_emb(query[None], key[None], cos, sin)
    return query, key


def _row_max_abs(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, torch.inf, dim=-1, keepdim=True)


def layer_candidates(shape: ModelShape) -> dict[str, list[Candidate]]:
    """Only those that take this model's sizes."""
    found = {"row_max_abs": [Candidate("linalg_vector_norm", _row_max_abs)]}
    if shape.hidden_size * shape.dtype.itemsize >= 32:
        found["rms_norm"] = [Candidate("npu_rms_norm", _rms_norm)]
        found["add_rms_norm"] = [Candidate("npu_add_rms_norm", _add_rms_norm)]
    if 2 * shape.intermediate_size % _SWIGLU_ALIGNMENT == 0:
        found["swiglu"] = [Candidate("npu_swiglu", swiglu)]
    if shape.head_size in _ROTARY_HEAD_SIZES:
        found["rotary"] = [Candidate("npu_apply_rotary_pos_emb", _rotary)]
    return found
