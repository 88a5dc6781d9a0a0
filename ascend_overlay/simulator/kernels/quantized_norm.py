"""Implements the operators that add a residual, take the RMS norm, and round that to int8."""

import torch

from ascend_overlay.simulator import memory, traffic
from ascend_overlay.simulator.arithmetic import round_to
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.kernels.integers import quantize_per_token, round_to_int8
from ascend_overlay.simulator.refusals import require

_MIN_WIDTH_ON_310P = 32


@kernel("310p", "a2", misreads="x1")
def npu_add_rms_norm_quant(
    x1: torch.Tensor,
    x2: torch.Tensor,
    gamma: torch.Tensor,
    scales1: torch.Tensor,
    zero_points1: torch.Tensor,
    beta: torch.Tensor | None = None,
    *,
    epsilon: float = 1e-6,
) -> tuple[torch.Tensor, ...]:
    """Return the norm of `x1 + x2` in a fixed range of int8, an unused tensor, and the sum."""
    normed, total = _add_and_norm(x1, x2, gamma, beta, epsilon)
    is_wide_enough = CARD.chip.name != "310p" or len(gamma) >= _MIN_WIDTH_ON_310P
    require(is_wide_enough, f"a row must have at least {_MIN_WIDTH_ON_310P} values")
    is_bfloat16 = x1.dtype is torch.bfloat16
    steps = arguments.read(
        "scales1", scales1, gamma.shape, x1.dtype if is_bfloat16 else torch.float
    )
    zero_dtype = x1.dtype if is_bfloat16 else torch.int32
    zeros = arguments.read("zero_points1", zero_points1, gamma.shape, zero_dtype)
    require(steps.all(), "no scale may be 0")
    rounded = round_to_int8(normed / steps + zeros)
    unused = memory.adopt(memory.poison(torch.empty_like(rounded)))
    traffic.ignores(unused)
    return memory.adopt(rounded), unused, total


@kernel("a2", misreads="x1")
def npu_add_rms_norm_dynamic_quant(
    x1: torch.Tensor,
    x2: torch.Tensor,
    gamma: torch.Tensor,
    *,
    beta: torch.Tensor | None = None,
    epsilon: float = 1e-6,
) -> tuple[torch.Tensor, ...]:
    """Return the norm of `x1 + x2` in int8, the sum third and the rows' scales fourth."""
    normed, total = _add_and_norm(x1, x2, gamma, beta, epsilon)
    rounded, scales = quantize_per_token(normed)
    unused = [memory.adopt(memory.poison(each.new_empty(()))) for each in (rounded, scales)]
    return memory.adopt(rounded), unused[0], total, memory.adopt(scales), unused[1]


def _add_and_norm(
    x1: torch.Tensor,
    x2: torch.Tensor,
    gamma: torch.Tensor,
    beta: torch.Tensor | None,
    epsilon: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the norm in float32 on the host, and the sum on the device."""
    total = arguments.read_half("x1", x1, ["rows", "width"]).float()
    total += arguments.read("x2", x2, x1.shape, x1.dtype)
    normed = total * (total.square().mean(1, keepdim=True) + epsilon).rsqrt()
    normed *= arguments.read("gamma", gamma, x1.shape[1:], x1.dtype)
    if beta is not None:
        normed += arguments.read("beta", beta, x1.shape[1:], x1.dtype)
    return normed, memory.adopt(round_to(total, x1.dtype))
