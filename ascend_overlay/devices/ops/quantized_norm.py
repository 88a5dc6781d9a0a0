"""Defines the residual sum and RMS norm whose result goes, in int8, to one linear layer."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import QuantParams
from ascend_overlay.devices.native.quantized import Int8Rows, Rows
from ascend_overlay.devices.op import Op, Outcome, Resolver
from ascend_overlay.devices.ops.norm import ADD_RMS_NORM
from ascend_overlay.devices.ops.quantized import to_host_floats, tolerance_of_int8_inputs
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import RowShape, SampleModel


class QuantNormShape(NamedTuple):
    """Describes the norm's rows. An older CANN takes no bias, so the trial must know of one."""

    dtype: torch.dtype
    width: int
    has_bias: bool


class NormWeights(NamedTuple):
    """Holds a norm's parameters, and the next layer's range of inputs if that is fixed."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float
    input_range: QuantParams | None


# (x, residual), both [T, width] -> (the sum normed, the sum). Plain torch leaves it in floats.
QuantNorm = Callable[[Tensor, Tensor], tuple[Rows, Tensor]]
QuantNormKernel = Callable[[NormWeights], QuantNorm]  # called once for each norm

_EPSILON = 0.25  # large enough that ignoring it shows
_STEP, _OFFSET = 2**-6 * 1.25, -9.0  # some inputs are clamped


def _native(resolver: Resolver, shape: QuantNormShape) -> QuantNormKernel:
    add_rms_norm = resolver.resolve(ADD_RMS_NORM, RowShape(shape.dtype, shape.width))

    def apply(norm: NormWeights, x: Tensor, residual: Tensor) -> tuple[Rows, Tensor]:
        normed, total = add_rms_norm(x, residual, norm.weight, norm.epsilon)
        return normed if norm.bias is None else normed + norm.bias, total

    return lambda norm: partial(apply, norm)


def _trial(
    is_static: bool, samples: Samples, shape: QuantNormShape, kernel: QuantNormKernel
) -> Outcome:
    x, residual = samples.random(2, NUM_TOKENS, shape.width)
    weight, bias = samples.random(2, shape.width)
    total = x + residual
    expected = total / (total.square().mean(1, keepdim=True) + _EPSILON).sqrt() * weight
    expected += bias * shape.has_bias
    input_range = QuantParams(*(samples.move(torch.tensor([n])) for n in (_STEP, _OFFSET)))
    apply = kernel(
        NormWeights(
            weight=samples.put(weight),
            bias=samples.put(bias) if shape.has_bias else None,
            epsilon=_EPSILON,
            input_range=input_range if is_static else None,
        )
    )
    outcome = []
    for n in NUM_TOKENS, 1:
        normed, summed = apply(samples.put(x[:n]), samples.put(residual[:n]))
        if not is_static:
            outcome.append((to_host_floats(normed), expected[:n]))
        elif isinstance(normed, Int8Rows):
            outcome.append((normed.values, _in_steps(expected[:n])))
        else:
            outcome.append((_in_steps(to_host_floats(normed)), _in_steps(expected[:n])))
        outcome.append((summed, total[:n]))
    return outcome


def _in_steps(x: Tensor) -> Tensor:
    return (x / _STEP + _OFFSET).clamp(-128, 127)


def _selftest_shape(model: SampleModel) -> QuantNormShape | None:
    return QuantNormShape(*model.hidden, has_bias=True) if model.quantized else None


def _norm_op(role: str, *, is_static: bool) -> Op[QuantNormShape, QuantNormKernel]:
    return Op(
        role=role,
        native=_native,
        trial=partial(_trial, is_static),
        selftest_shape=_selftest_shape,
        tolerance=tolerance_of_int8_inputs,
        native_allows_graphs=True,
        optional=True,
    )


STATIC_QUANT_NORM = _norm_op("add_rms_norm_quant", is_static=True)
DYNAMIC_QUANT_NORM = _norm_op("add_rms_norm_dynamic_quant", is_static=False)
