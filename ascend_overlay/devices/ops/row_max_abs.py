"""Defines the largest magnitude of each row, by which an overflow is found."""

from collections.abc import Callable

import torch
from torch import Tensor

from ascend_overlay.devices.op import Op, Outcome
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import RowShape

# [T, N] -> [T, 1], at any N and in float32 too. A result is not finite if its row is not.
RowMaxAbsKernel = Callable[[Tensor], Tensor]


def native_row_max_abs(x: Tensor) -> Tensor:
    # Whether a card's maximum passes a NaN on is not documented. Its sum does.
    nan_or_zero = x.sum(-1, keepdim=True, dtype=torch.float32).mul_(0)
    return nan_or_zero.add_(x.abs().amax(-1, keepdim=True))


def _trial(samples: Samples, shape: RowShape, kernel: RowMaxAbsKernel) -> Outcome:
    """Let the device make the overflows, so that they are inf and NaN only if it has those."""
    outcome = []
    for dtype in shape.dtype, torch.float32:  # the second is for logits
        largest = torch.finfo(dtype).max
        x = samples.random(NUM_TOKENS, shape.width)
        x[0, -1] = x[2, 5] = 0.75 * largest
        x[1, 0] = -0.75 * largest
        doubled = samples.move(x.to(dtype)) * 2
        doubled[2] -= doubled[2].clone()
        found = kernel(doubled).cpu()
        expected = doubled.cpu().float().abs().amax(-1, keepdim=True)
        outcome += [(found[3:], expected[3:]), (found < largest, (expected < largest).float())]
    return outcome


ROW_MAX_ABS = Op[RowShape, RowMaxAbsKernel](
    role="row_max_abs",
    native=lambda resolver, shape: native_row_max_abs,
    trial=_trial,
    selftest_shape=lambda model: model.hidden,
    native_allows_graphs=True,
    optional=True,  # the host's logits are checked where they are sampled
)
