"""Defines the products of experts' rows with their quantized matrices, all in one call."""

from collections.abc import Callable
from functools import partial
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native import quantized as native
from ascend_overlay.devices.native.moe import Groups, for_each_expert
from ascend_overlay.devices.native.quantized import Rows
from ascend_overlay.devices.op import Op, Outcome, Resolver
from ascend_overlay.devices.ops.activation import SWIGLU
from ascend_overlay.devices.ops.quantized import (
    Prepacked,
    draw_product,
    to_host_floats,
    tolerance_of_int8_inputs,
    unchanged,
)
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import RowShape, SampleModel, Scheme

_COUNTS = (5, 0, NUM_TOKENS - 6, 1)  # of each expert's rows, in the trials


class GroupedShape(NamedTuple):
    """Describes one matrix of each of a worker's experts."""

    dtype: torch.dtype
    num_experts: int
    num_inputs: int
    num_outputs: int
    group_size: int = 0  # of the inputs that share a scale, for a scheme that has groups


class GroupedQuantKernel(NamedTuple, Generic[Prepacked]):
    prepack: Callable[[QuantWeight], Prepacked]  # of all experts, with each field stacked
    # (prepacked weights, rows in their experts' order, groups). Only DYNAMIC_EXPERTS_SWIGLU
    # gives rows in int8, and only DYNAMIC_EXPERTS and INT4_EXPERTS get them.
    apply: Callable[[Prepacked, Rows, Groups], Rows]


def stack(matrices: list[QuantWeight]) -> QuantWeight:
    """Stack each field that the matrices have."""
    fields = zip(*matrices, strict=True)
    return QuantWeight._make(None if field[0] is None else torch.stack(field) for field in fields)


def _trial(
    scheme: Scheme, samples: Samples, shape: GroupedShape, kernel: GroupedQuantKernel
) -> Outcome:
    # Few outputs, which are as well or as badly aligned as the layer's.
    num_outputs = min(shape.num_outputs, 64 + shape.num_outputs % 64)
    sizes = shape.num_inputs, num_outputs, shape.group_size
    products = [draw_product(samples, scheme, n, *sizes) for n in _COUNTS]
    inputs, matrices, results = map(list, zip(*products, strict=True))
    prepacked = kernel.prepack(stack(matrices).to(samples.device.torch_device))
    rows, counts = samples.put(torch.cat(inputs)), torch.tensor(_COUNTS)
    forms = (
        Groups(samples.move(counts), cumulative=False),
        Groups(samples.move(counts.cumsum(0)), cumulative=True),
    )
    return [
        (to_host_floats(kernel.apply(prepacked, rows, groups)), torch.cat(results))
        for groups in forms
    ]


def _trial_swiglu(samples: Samples, shape: GroupedShape, kernel: GroupedQuantKernel) -> Outcome:
    products = _trial(Scheme.DYNAMIC, samples, shape, kernel)
    halves = ((found, *product.chunk(2, 1)) for found, product in products)
    return [(found, gate * gate.sigmoid() * up) for found, gate, up in halves]


def _native_swiglu(resolver: Resolver, shape: GroupedShape) -> GroupedQuantKernel:
    matmul = resolver.resolve(DYNAMIC_EXPERTS, shape)
    swiglu = resolver.resolve(SWIGLU, RowShape(shape.dtype, shape.num_outputs))

    def apply(prepacked: object, rows: Rows, groups: Groups) -> Tensor:
        return swiglu(native.in_floats(matmul.apply(prepacked, rows, groups)))

    return GroupedQuantKernel(matmul.prepack, apply)


def _selftest_shape(model: SampleModel) -> GroupedShape | None:
    if not model.quantized:
        return None
    return GroupedShape(model.hidden.dtype, 128, num_inputs=2048, num_outputs=1536, group_size=256)


def _grouped_op(
    role: str, scheme: Scheme, product: Callable[[Rows, QuantWeight], Tensor]
) -> Op[GroupedShape, GroupedQuantKernel]:
    return Op(
        role=role,
        native=lambda resolver, shape: GroupedQuantKernel(
            unchanged, partial(native.expert_by_expert, product)
        ),
        trial=partial(_trial, scheme),
        selftest_shape=_selftest_shape,
        tolerance=tolerance_of_int8_inputs,
        optional=scheme is not Scheme.DYNAMIC,
    )


STATIC_EXPERTS = _grouped_op("static_experts", Scheme.STATIC, native.static)
DYNAMIC_EXPERTS = _grouped_op(Scheme.DYNAMIC_EXPERTS.value, Scheme.DYNAMIC, native.dynamic)
WEIGHT_ONLY_EXPERTS = _grouped_op("weight_only_experts", Scheme.WEIGHT_ONLY, native.weight_only)
INT4_EXPERTS = _grouped_op("int4_experts", Scheme.INT4, partial(native.unpacking, native.dynamic))
W4A16_EXPERTS = _grouped_op(
    "w4a16_experts", Scheme.W4A16, partial(native.unpacking, native.by_group)
)
W4A8_BY_GROUP_EXPERTS = _grouped_op(
    Scheme.W4A8_BY_GROUP.value,
    Scheme.W4A8_BY_GROUP,
    partial(native.unpacking, native.dynamic_by_group),
)
GROUPED_OPS = {  # best first
    Scheme.STATIC: [STATIC_EXPERTS],
    Scheme.DYNAMIC: [DYNAMIC_EXPERTS],
    Scheme.WEIGHT_ONLY: [WEIGHT_ONLY_EXPERTS],
    Scheme.INT4: [INT4_EXPERTS],
    Scheme.W4A16: [W4A16_EXPERTS],
    Scheme.W4A8_BY_GROUP: [W4A8_BY_GROUP_EXPERTS, W4A16_EXPERTS],
}
# The product with the gate and up matrices, and SwiGLU. A kernel may round its result to int8.
DYNAMIC_EXPERTS_SWIGLU = Op[GroupedShape, GroupedQuantKernel](
    role="dynamic_experts_swiglu",
    native=_native_swiglu,
    trial=_trial_swiglu,
    selftest_shape=_selftest_shape,
    tolerance=tolerance_of_int8_inputs,
    native_allows_graphs=True,  # the two operators that it resolves answer for themselves
    optional=True,
)

# (the function that runs one expert, its number of outputs, rows, groups)
ExpertLoop = Callable[[Callable[[int, Tensor], Tensor], int, Tensor, Groups], Tensor]


def _trial_loop(samples: Samples, shape: GroupedShape, kernel: ExpertLoop) -> Outcome:
    x, counts = samples.random(NUM_TOKENS, 16), torch.tensor(_COUNTS)
    groups = Groups(samples.move(counts), cumulative=False)
    found = kernel(lambda n, rows: rows + n, 16, samples.put(x), groups)
    return [(found, x + torch.repeat_interleave(counts)[:, None])]


# For experts that no grouped matmul takes. Each runs as a linear layer, once the host knows which
# have rows, so no graph can hold them.
EXPERT_LOOP = Op[GroupedShape, ExpertLoop](
    role="expert_loop",
    native=lambda resolver, shape: for_each_expert,
    trial=_trial_loop,
    selftest_shape=_selftest_shape,
)
