"""Implements the RMS norms and the gated activations."""

import torch

from ascend_overlay.simulator import memory
from ascend_overlay.simulator.arithmetic import round_to
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.kernel_registry import kernel
from ascend_overlay.simulator.kernels import arguments
from ascend_overlay.simulator.refusals import require


@kernel("310p", "a2", misreads="input")
def npu_rms_norm(
    input: torch.Tensor, gamma: torch.Tensor, epsilon: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the normalized input, and the reciprocal of each row's RMS."""
    normed, rstd = _rms_norm(read_floats("input", input).float(), gamma, input.dtype, epsilon)
    return memory.adopt(normed), memory.adopt(rstd)


@kernel("a2", misreads="input")
def npu_gemma_rms_norm(
    input: torch.Tensor, gamma: torch.Tensor, epsilon: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor]:
    """Do as `npu_rms_norm`, but scale by 1 + `gamma`, which is summed in float32."""
    values = read_floats("input", input).float()
    normed, rstd = _rms_norm(values, gamma, input.dtype, epsilon, offset=1)
    return memory.adopt(normed), memory.adopt(rstd)


@kernel("310p", "a2", misreads="x1")
def npu_add_rms_norm(
    x1: torch.Tensor, x2: torch.Tensor, gamma: torch.Tensor, epsilon: float = 1e-6
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the norm of `x1 + x2`, an unusable `rstd`, and the sum."""
    total = read_floats("x1", x1).float() + arguments.read("x2", x2, x1.shape, x1.dtype)
    normed, rstd = _rms_norm(total, gamma, x1.dtype, epsilon)
    # On the 310P this operator's rstd means nothing, so nothing may rely on it.
    memory.poison(rstd)
    return memory.adopt(normed), memory.adopt(rstd), memory.adopt(round_to(total, x1.dtype))


@kernel("310p", "a2", misreads="input")
def npu_swiglu(input: torch.Tensor, dim: int = -1) -> torch.Tensor:
    """Return the SiLU of the first half along `dim`, times the second half."""
    values = read_floats("input", input)
    width = values.shape[-1]
    alignment = CARD.chip.swiglu_alignment
    require(width % alignment == 0, f"{alignment} must divide the last dimension, which is {width}")
    require(values.shape[dim] % 2 == 0, f"dimension {dim} must have two equal halves")
    gate, up = values.float().chunk(2, dim)
    return memory.adopt(round_to(torch.nn.functional.silu(gate) * up, input.dtype))


@kernel("a2", misreads="x")
def npu_clipped_swiglu(
    x: torch.Tensor,
    *,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> torch.Tensor:
    """Return a * sigmoid(alpha * a) * (b + bias), with a at most `limit` and b within it."""
    values = read_floats("x", x).float()
    require(x.dim() > 1 and x.is_contiguous(), "`x` must be contiguous, with several dimensions")
    require(x.shape[-1] % 2 == 0, "the last dimension must be even")
    a, b = (values[..., ::2], values[..., 1::2]) if interleaved else values.chunk(2, -1)
    a, b = a.clamp(max=limit), b.clamp(-limit, limit)
    return memory.adopt(round_to(a * (alpha * a).sigmoid() * (b + bias), x.dtype))


@kernel("a2", misreads="self")
def npu_geglu(
    self: torch.Tensor, dim: int = -1, approximate: int = 1, activate_left: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return one half times the GELU of the other, by default the second, and that GELU."""
    values = read_floats("self", self).float()
    require(approximate in (0, 1), "`approximate` must be 0 for erf, or 1 for tanh")
    require(values.shape[dim] % 2 == 0, f"dimension {dim} must have two equal halves")
    left, right = values.chunk(2, dim)
    gate, up = (left, right) if activate_left else (right, left)
    gelu = torch.nn.functional.gelu(gate, approximate="tanh" if approximate else "none")
    return memory.adopt(round_to(gelu * up, self.dtype)), memory.adopt(round_to(gelu, self.dtype))


def read_floats(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Read an input in any float type of 16 or 32 bits."""
    arguments.require_on_device(name, tensor)
    is_float = tensor.dtype in (torch.float16, torch.bfloat16, torch.float32)
    require(is_float, f"`{name}` must be a float of 16 or 32 bits, not {tensor.dtype}")
    require(tensor.dim(), f"`{name}` must have at least one dimension")
    return arguments.read(name, tensor, tensor.shape, tensor.dtype)


def _rms_norm(
    values: torch.Tensor, gamma: torch.Tensor, dtype: torch.dtype, epsilon: float, offset: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    width = values.shape[-1]
    least = CARD.chip.min_norm_bytes
    require(width * dtype.itemsize >= least, f"the last dimension must be at least {least} bytes")
    weights = arguments.read("gamma", gamma, [width], dtype)
    rstd = (values.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return round_to(values * rstd * (offset + weights.float()), dtype), rstd
