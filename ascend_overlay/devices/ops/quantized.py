"""Defines the products with quantized weights. The shape of each is that of its input."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native import quantized as native
from ascend_overlay.devices.op import TOLERANCE, Op, Outcome
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import RowShape, SampleModel, Scheme

_OUTPUTS = 48  # in the trials


class QuantKernel(NamedTuple):
    prepack: Callable[[QuantWeight], QuantWeight]  # lays a weight out for `apply`, once
    apply: Callable[[Tensor, QuantWeight], Tensor]  # on x [T, inputs]


class GroupedQuantKernel(NamedTuple):
    prepack: Callable[[QuantWeight], QuantWeight]  # of all experts, stacked
    # (prepacked weights, rows in their experts' order, the row at which each expert's end)
    apply: Callable[[QuantWeight, Tensor, Tensor], Tensor]


def _trial_static(samples: Samples, shape: RowShape, kernel: QuantKernel) -> Outcome:
    x, weight, scale = _operands(samples, shape, bound=128)
    # The range is narrow enough that some inputs are clamped.
    input_scale, input_offset = torch.tensor([0.0173]), torch.tensor([-9.0])
    int_bias = (samples.random(_OUTPUTS) * 2**17).int()
    rounded = (x / input_scale + input_offset).round().clamp(-128, 127)
    expected = (rounded @ weight.T + int_bias) * scale * input_scale
    quantized = QuantWeight(
        weight=weight.to(torch.int8),
        scale=scale * input_scale,
        input_scale=input_scale,
        input_offset=input_offset,
        int_bias=int_bias,
    )
    return _at_two_sizes(samples, kernel, x, quantized, expected)


def _trial_dynamic(samples: Samples, shape: RowShape, kernel: QuantKernel) -> Outcome:
    x, weight, scale = _operands(samples, shape, bound=128)
    expected = _rounded_by_token(x) @ weight.T * scale
    return _at_two_sizes(samples, kernel, x, QuantWeight(weight.to(torch.int8), scale), expected)


def _trial_weight_only(samples: Samples, shape: RowShape, kernel: QuantKernel) -> Outcome:
    x, weight, scale = _operands(samples, shape, bound=128)
    expected = x @ weight.T * scale
    return _at_two_sizes(samples, kernel, x, QuantWeight(weight.to(torch.int8), scale), expected)


def _trial_int4(samples: Samples, shape: RowShape, kernel: QuantKernel) -> Outcome:
    x, weight, scale = _operands(samples, shape, bound=8)
    packed = (weight[0::2] % 16 + weight[1::2] * 16).to(torch.int8)
    expected = _rounded_by_token(x) @ weight.T * scale
    return _at_two_sizes(samples, kernel, x, QuantWeight(packed, scale), expected)


def _trial_experts(samples: Samples, shape: RowShape, kernel: GroupedQuantKernel) -> Outcome:
    sizes = [5, 0, NUM_TOKENS - 5]
    inputs, weights, scales = zip(*(_operands(samples, shape, 128) for _ in sizes), strict=True)
    x = inputs[0]
    parts = zip(_rounded_by_token(x).split(sizes), weights, scales, strict=True)
    expected = torch.cat([rows @ weight.T * scale for rows, weight, scale in parts])
    stacked = QuantWeight(torch.stack(weights).to(torch.int8), torch.stack(scales))
    prepacked = kernel.prepack(stacked.to(samples.device.torch_device))
    ends = samples.move(torch.tensor(sizes).cumsum(0))
    return [(kernel.apply(prepacked, samples.put(x), ends), expected)]


def _operands(samples: Samples, shape: RowShape, bound: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return rows of several magnitudes, whole weights below `bound`, and their scales."""
    magnitudes = torch.linspace(0.5, 2, NUM_TOKENS)[:, None]
    x = samples.rounded(samples.random(NUM_TOKENS, shape.width) * magnitudes)
    weight = torch.randint(-bound, bound, (_OUTPUTS, shape.width), generator=samples.generator)
    return x, weight.float(), (samples.random(_OUTPUTS).abs() + 0.5) / (bound * shape.width**0.5)


def _at_two_sizes(
    samples: Samples, kernel: QuantKernel, x: Tensor, weight: QuantWeight, expected: Tensor
) -> Outcome:
    prepacked = kernel.prepack(weight.to(samples.device.torch_device))
    return [(kernel.apply(samples.put(x[:n]), prepacked), expected[:n]) for n in (NUM_TOKENS, 1)]


def _rounded_by_token(x: Tensor) -> Tensor:
    scale = x.abs().amax(1, keepdim=True) / 127
    return (x / scale).round() * scale


def _tolerance_of_int8_inputs(shape: RowShape) -> float:
    """Allow, in float32 too, for an input on a tie that rounds the other way."""
    return max(TOLERANCE[shape.dtype], TOLERANCE[torch.float16])


def _selftest_shape(model: SampleModel) -> RowShape | None:
    return model.hidden if model.quantized else None


def _unchanged(weight: QuantWeight) -> QuantWeight:
    return weight


STATIC_LINEAR = Op[RowShape, QuantKernel](
    role=Scheme.STATIC.value,
    native=lambda resolver, shape: QuantKernel(_unchanged, native.static),
    trial=_trial_static,
    selftest_shape=_selftest_shape,
    tolerance=_tolerance_of_int8_inputs,
    native_allows_graphs=True,
)
DYNAMIC_LINEAR = Op[RowShape, QuantKernel](
    role=Scheme.DYNAMIC.value,
    native=lambda resolver, shape: QuantKernel(_unchanged, native.dynamic),
    trial=_trial_dynamic,
    selftest_shape=_selftest_shape,
    tolerance=_tolerance_of_int8_inputs,
    native_allows_graphs=True,
)
WEIGHT_ONLY_LINEAR = Op[RowShape, QuantKernel](
    role=Scheme.WEIGHT_ONLY.value,
    native=lambda resolver, shape: QuantKernel(_unchanged, native.weight_only),
    trial=_trial_weight_only,
    selftest_shape=_selftest_shape,
    native_allows_graphs=True,
)
INT4_LINEAR = Op[RowShape, QuantKernel](
    role=Scheme.INT4.value,
    native=lambda resolver, shape: QuantKernel(
        _unchanged, partial(native.unpacking, native.dynamic)
    ),
    trial=_trial_int4,
    selftest_shape=_selftest_shape,
    tolerance=_tolerance_of_int8_inputs,
    native_allows_graphs=True,
)
DYNAMIC_EXPERTS = Op[RowShape, GroupedQuantKernel](
    role=Scheme.DYNAMIC_EXPERTS.value,
    native=lambda resolver, shape: GroupedQuantKernel(_unchanged, native.dynamic_experts),
    trial=_trial_experts,
    selftest_shape=_selftest_shape,
    tolerance=_tolerance_of_int8_inputs,
)
LINEAR_OPS = {
    Scheme(op.role): op for op in (STATIC_LINEAR, DYNAMIC_LINEAR, WEIGHT_ONLY_LINEAR, INT4_LINEAR)
}
