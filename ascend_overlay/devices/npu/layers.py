"""torch_npu's kernels for the layers around attention."""

import torch_npu
from torch import Tensor

from ascend_overlay.devices.kernels import Candidate, ModelShape, Pair


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch_npu.npu_rms_norm(x, weight, epsilon)[0]


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Pair:
    normed, _, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
    return normed, total


def _swiglu(x: Tensor) -> Tensor:
    return torch_npu.npu_swiglu(x)


def _rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    # Not _npu_rotary_embedding: it keeps the first cos/sin table that it sees for good.
    query, key = query.contiguous(), key.contiguous()
    cos, sin = (x.contiguous()[None, :, None] for x in (cos, sin))
    torch_npu.npu_apply_rotary_pos_emb(query[None], key[None], cos, sin)
    return query, key


def layer_candidates(shape: ModelShape) -> dict[str, list[Candidate]]:
    """Only those that take this model's sizes."""
    found = {}
    if shape.hidden_size * shape.dtype.itemsize >= 32:
        found["rms_norm"] = [Candidate("npu_rms_norm", _rms_norm)]
        found["add_rms_norm"] = [Candidate("npu_add_rms_norm", _add_rms_norm)]
    if 2 * shape.intermediate_size % 32 == 0:
        found["swiglu"] = [Candidate("npu_swiglu", _swiglu)]
    if shape.head_size in (64, 128):
        found["rotary"] = [Candidate("npu_apply_rotary_pos_emb", _rotary)]
    return found
