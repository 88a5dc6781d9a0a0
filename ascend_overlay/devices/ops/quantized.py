"""Defines the products with quantized weights. The shape of each is that of its input."""

from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native import quantized as native
from ascend_overlay.devices.native.quantized import Rows
from ascend_overlay.devices.op import TOLERANCE, Op, Outcome, Shape, tolerance_of_dtype
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import GroupRowShape, RowShape, Scheme

Prepacked = TypeVar("Prepacked")

_OUTPUTS = 48  # in the trials


class QuantKernel(NamedTuple, Generic[Prepacked]):
    prepack: Callable[[QuantWeight], Prepacked]  # lays a weight out for `apply`, once
    apply: Callable[[Rows, Prepacked], Tensor]  # on x [T, inputs]


def draw_product(
    samples: Samples,
    scheme: Scheme,
    num_rows: int,
    num_inputs: int,
    num_outputs: int,
    group_size: int = 0,
) -> tuple[Tensor, QuantWeight, Tensor]:
    """Return rows of several magnitudes, a matrix on the host, and their product in float32."""
    magnitudes = torch.linspace(2, 0.5, num_rows).flip(0)[:, None]  # a lone row is a large one
    x = samples.rounded(samples.random(num_rows, num_inputs) * magnitudes)
    bound = 8 if scheme.is_int4 else 128
    size = num_outputs, num_inputs
    weight = torch.randint(-bound, bound, size, generator=samples.generator).float()
    scale = (samples.random(num_outputs).abs() + 0.5) / (bound * num_inputs**0.5)
    stored = weight[0::2] % 16 + weight[1::2] * 16 if scheme.is_int4 else weight
    matrix = QuantWeight(stored.to(torch.int8), scale)
    if scheme is Scheme.WEIGHT_ONLY:
        return x, matrix, x @ weight.T * scale
    step = x.abs().amax(1, keepdim=True) / 127
    rounded = (x / step).round() * step
    if scheme.has_groups:
        size = num_outputs, num_inputs // group_size
        scales = (samples.random(*size).abs() + 0.5) * scale[:, None]
        rounds = scheme is Scheme.W4A8_BY_GROUP  # which is symmetric
        offsets = (samples.random(*size) * (0 if rounds else bound / 4)).round()
        groups = torch.arange(num_inputs) // group_size
        product = (rounded if rounds else x) @ ((weight + offsets[:, groups]) * scales[:, groups]).T
        return x, matrix._replace(scale=scales, offset=offsets), product
    if scheme is not Scheme.STATIC:
        return x, matrix, rounded @ weight.T * scale
    # Each matrix has a range of its own, which is narrow enough that some inputs are clamped.
    step, offset = 0.0173 + samples.random(1).abs() / 100, (samples.random(1) * 4).round() - 9
    int_bias = (samples.random(num_outputs) * 2**17).int()
    rounded = (x / step + offset).round().clamp(-128, 127)
    matrix = QuantWeight(matrix.weight, scale * step, step, offset, int_bias)
    return x, matrix, (rounded @ weight.T + int_bias) * scale * step


def to_host_floats(found: Rows) -> Tensor:
    """Return what a kernel gave as float32 on the host. Rows in int8 must have their own scale."""
    if isinstance(found, Tensor):
        return found.cpu().float()
    assert found.scale is not None
    return found.values.cpu() * found.scale.cpu()[:, None]


def _trial(
    scheme: Scheme, samples: Samples, shape: RowShape | GroupRowShape, kernel: QuantKernel
) -> Outcome:
    group_size = shape.group_size if isinstance(shape, GroupRowShape) else 0
    x, matrix, expected = draw_product(
        samples, scheme, NUM_TOKENS, shape.width, _OUTPUTS, group_size
    )
    prepacked = kernel.prepack(matrix.to(samples.device.torch_device))
    return [(kernel.apply(samples.put(x[:n]), prepacked), expected[:n]) for n in (NUM_TOKENS, 1)]


def tolerance_of_int8_inputs(shape: Shape) -> float:
    """Allow, in float32 too, for an input on a tie that rounds the other way."""
    return max(TOLERANCE[shape.dtype], TOLERANCE[torch.float16])


def unchanged(weight: QuantWeight) -> QuantWeight:
    return weight


def _linear_op(
    scheme: Scheme, product: Callable[[Rows, QuantWeight], Tensor]
) -> Op[RowShape, QuantKernel]:
    return Op(
        role=scheme.value,
        native=lambda resolver, shape: QuantKernel(unchanged, product),
        trial=partial(_trial, scheme),
        selftest_shape=lambda model: model.hidden if model.quantized else None,
        tolerance=tolerance_of_dtype if scheme is Scheme.WEIGHT_ONLY else tolerance_of_int8_inputs,
        native_allows_graphs=True,
    )


STATIC_LINEAR = _linear_op(Scheme.STATIC, native.static)
DYNAMIC_LINEAR = _linear_op(Scheme.DYNAMIC, native.dynamic)
WEIGHT_ONLY_LINEAR = _linear_op(Scheme.WEIGHT_ONLY, native.weight_only)
INT4_LINEAR = _linear_op(Scheme.INT4, partial(native.unpacking, native.dynamic))
LINEAR_OPS = {
    Scheme(op.role): op for op in (STATIC_LINEAR, DYNAMIC_LINEAR, WEIGHT_ONLY_LINEAR, INT4_LINEAR)
}


def _group_linear_op(
    scheme: Scheme, product: Callable[[Rows, QuantWeight], Tensor]
) -> Op[GroupRowShape, QuantKernel]:
    return Op(
        role=scheme.value,
        native=lambda resolver, shape: QuantKernel(unchanged, product),
        trial=partial(_trial, scheme),
        selftest_shape=lambda model: GroupRowShape(*model.hidden, 128) if model.quantized else None,
        native_allows_graphs=True,
    )


W4A16_LINEAR = _group_linear_op(Scheme.W4A16, partial(native.unpacking, native.by_group))
W8A16_BY_GROUP_LINEAR = _group_linear_op(Scheme.W8A16_BY_GROUP, native.by_group)
