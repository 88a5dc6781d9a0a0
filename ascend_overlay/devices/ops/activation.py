"""Defines SwiGLU: the SiLU of the first half of each row, times the second half."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.op import Op, Outcome
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import RowShape

SwiGLUKernel = Callable[[Tensor], Tensor]


def native_swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


def _trial(samples: Samples, shape: RowShape, kernel: SwiGLUKernel) -> Outcome:
    gate, up = samples.random(2, NUM_TOKENS, shape.width // 2)
    return [(kernel(samples.put(torch.cat((gate, up), 1))), gate * gate.sigmoid() * up)]


SWIGLU = Op[RowShape, SwiGLUKernel](
    role="swiglu",
    native=lambda resolver, shape: native_swiglu,
    trial=_trial,
    selftest_shape=lambda model: model.hidden._replace(width=2 * model.intermediate_size),
    native_allows_graphs=True,
)
