"""Defines the gated activations. SwiGLU is the SiLU of a row's first half, times its second."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.op import Op, Outcome, Resolver
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import (
    GPT_OSS_SWIGLU,
    SILU,
    Activation,
    MoEShape,
    RowShape,
    SampleModel,
)

SwiGLUKernel = Callable[[Tensor], Tensor]


class GatedShape(NamedTuple):
    dtype: torch.dtype
    width: int  # of gate and up together
    activation: Activation

    @classmethod
    def of(cls, experts: MoEShape) -> "GatedShape":
        return cls(experts.dtype, 2 * experts.intermediate_size, experts.activation)


def native_swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.silu(gate).mul_(up)


def native_activation(activation: Activation) -> SwiGLUKernel:
    """Return any gated activation in plain torch."""
    if activation.limit is not None:
        return partial(_clamped_swiglu, activation, activation.limit)
    approximate = "tanh" if activation.function == "gelu_tanh" else "none"
    return native_swiglu if activation == SILU else partial(_geglu, approximate)


def _clamped_swiglu(activation: Activation, limit: float, x: Tensor) -> Tensor:
    gate, up = (x[..., ::2], x[..., 1::2]) if activation.interleaved else x.chunk(2, dim=-1)
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return (gate * activation.alpha).sigmoid_().mul_(gate).mul_(up.add_(activation.beta))


def _geglu(approximate: str, x: Tensor) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    return functional.gelu(gate, approximate=approximate).mul_(up)


def reference_activation(activation: Activation, x: Tensor) -> Tensor:
    """Compute a gated activation by its formula, for the trials."""
    pairs = x.unflatten(-1, (-1, 2)) if activation.interleaved else x.unflatten(-1, (2, -1)).mT
    gate, up = pairs.unbind(-1)
    if activation.function == "gelu":
        return gate * (1 + torch.erf(gate / 2**0.5)) / 2 * up
    if activation.function == "gelu_tanh":
        return gate * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2 * up
    if (limit := activation.limit) is not None:
        gate, up = gate.where(gate < limit, limit), up.where(up.abs() < limit, up.sign() * limit)
    return gate / (1 + torch.exp(-activation.alpha * gate)) * (up + activation.beta)


def _trial_gated(samples: Samples, shape: GatedShape, kernel: SwiGLUKernel) -> Outcome:
    """Run values beyond the limit, and small ones, in which alpha and beta show."""
    scales = shape.activation.limit or 2, 0.5
    inputs = (samples.random(NUM_TOKENS, shape.width, scale=scale) for scale in scales)
    return [(kernel(samples.put(x)), reference_activation(shape.activation, x)) for x in inputs]


def _gated_in_selftest(model: SampleModel) -> GatedShape | None:
    if not model.moe:
        return None
    activation = Activation("gelu_tanh") if model.moe.use_ep else GPT_OSS_SWIGLU
    return GatedShape.of(model.moe._replace(activation=activation))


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
# Any but plain SwiGLU.
GATED_ACTIVATION = Op[GatedShape, SwiGLUKernel](
    role="gated_activation",
    native=lambda resolver, shape: native_activation(shape.activation),
    trial=_trial_gated,
    selftest_shape=_gated_in_selftest,
    native_allows_graphs=True,
)


def resolve_activation(resolver: Resolver, experts: MoEShape) -> SwiGLUKernel:
    """Return the kernel that goes between the two matrices of such experts."""
    shape = GatedShape.of(experts)
    if shape.activation == SILU:
        return resolver.resolve(SWIGLU, RowShape(shape.dtype, shape.width))
    return resolver.resolve(GATED_ACTIVATION, shape)
