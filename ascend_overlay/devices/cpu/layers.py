"""Offers the host's kernels for linear layers and norms.

They are for float32, as only some processors have kernels for 16 bits.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.linear import LINEAR, LinearKernel
from ascend_overlay.devices.ops.norm import ADD_RMS_NORM, RMS_NORM, AddRMSNormKernel, RMSNormKernel
from ascend_overlay.devices.shapes import RowShape

CANDIDATES = CandidateTable()
_TYPICAL_BATCH = 32  # a hint for oneDNN's choice of layout; any batch works with it


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_BATCH)


def _packed_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.jit.is_tracing():
        return _scripted_linear()(x, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _scripted_linear() -> Callable[..., Tensor]:
    """Return oneDNN's product as a script, since the tracer cannot record its empty list."""
    return torch.jit.CompilationUnit(
        "def linear(x: Tensor, weight: Tensor, bias: Optional[Tensor]):\n"
        "    scalars: List[Optional[number]] = []\n"
        "    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, 'none', scalars, '')\n"
    ).linear


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return torch.rms_norm(x, [len(weight)], weight, epsilon)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Pair:
    total = x + residual
    return _rms_norm(total, weight, epsilon), total


@CANDIDATES.offer(LINEAR)
def _linear(device: Device, shape: RowShape) -> list[Candidate[LinearKernel]]:
    usable = shape.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    return [Candidate("onednn", LinearKernel(_pack, _packed_linear))] if usable else []


@CANDIDATES.offer(RMS_NORM)
def _norm(device: Device, shape: RowShape) -> list[Candidate[RMSNormKernel]]:
    return [Candidate("rms_norm", _rms_norm)] if shape.dtype == torch.float32 else []


@CANDIDATES.offer(ADD_RMS_NORM)
def _add_norm(device: Device, shape: RowShape) -> list[Candidate[AddRMSNormKernel]]:
    return [Candidate("rms_norm", _add_rms_norm)] if shape.dtype == torch.float32 else []
