"""Defines the RMS norm, alone and after a residual sum, and Gemma's, which scales by 1 + weight."""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.op import Op, Outcome, Resolver
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import RowShape, SampleModel

# (x, weight, epsilon)
RMSNormKernel = Callable[[Tensor, Tensor, float], Tensor]
# (x, residual, weight, epsilon) -> (the sum normed, the sum)
AddRMSNormKernel = Callable[[Tensor, Tensor, Tensor, float], Pair]


class GemmaNorm(NamedTuple):
    """Holds one layer's norm, with its weight and epsilon bound."""

    norm: Callable[[Tensor], Tensor]
    add_and_norm: Callable[[Tensor, Tensor], Pair]  # -> (the sum normed, the sum)

    @classmethod
    def adding_apart(cls, norm: Callable[[Tensor], Tensor]) -> Self:
        """Return the pair for a kernel that does not add the residual itself."""

        def add_and_norm(x: Tensor, residual: Tensor) -> Pair:
            total = x + residual
            return norm(total), total

        return cls(norm, add_and_norm)


# (weight, epsilon). It is called once, and must leave the weight as it was loaded.
GemmaNormKernel = Callable[[Tensor, float], GemmaNorm]

_EPSILON = 0.25  # large enough that ignoring it shows
_LARGEST_HEAD = 256


def _native(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.float()  # squares overflow float16
    scale = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return (wide * scale).to(x.dtype).mul_(weight)


def _native_add(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Pair:
    total = x + residual
    return _native(total, weight, epsilon), total


def _native_gemma(resolver: Resolver, shape: RowShape) -> GemmaNormKernel:
    """Take the plain norm in float32, in which 1 + weight is exact."""
    kernel = resolver.resolve(RMS_NORM, shape._replace(dtype=torch.float32))

    def bind(weight: Tensor, epsilon: float) -> GemmaNorm:
        scale = weight.float() + 1
        return GemmaNorm.adding_apart(lambda x: kernel(x.float(), scale, epsilon).to(x.dtype))

    return bind


def _reference(x: Tensor, weight: Tensor) -> Tensor:
    return x / ((x * x).mean(-1, keepdim=True) + _EPSILON).sqrt() * weight


def _trial(samples: Samples, shape: RowShape, kernel: RMSNormKernel) -> Outcome:
    by_token = samples.random(NUM_TOKENS, shape.width)
    # As in Qwen3's norm of each head. Its squares overflow float16.
    by_head = samples.random(NUM_TOKENS, 2, min(shape.width, _LARGEST_HEAD)) * 256
    outcome = []
    for x in by_token, by_head:
        weight = samples.random(x.shape[-1])
        found = kernel(samples.put(x), samples.put(weight), _EPSILON)
        outcome.append((found, _reference(x, weight)))
    strided, _ = samples.put_side_by_side((by_head, -by_head), 1)
    return [*outcome, (kernel(strided, samples.put(weight), _EPSILON), _reference(by_head, weight))]


def _trial_add(samples: Samples, shape: RowShape, kernel: AddRMSNormKernel) -> Outcome:
    x, residual = samples.random(2, NUM_TOKENS, shape.width)
    weight = samples.random(shape.width)
    normed, total = kernel(samples.put(x), samples.put(residual), samples.put(weight), _EPSILON)
    return [(normed, _reference(x + residual, weight)), (total, x + residual)]


def _trial_gemma(samples: Samples, shape: RowShape, kernel: GemmaNormKernel) -> Outcome:
    x, residual = samples.random(2, NUM_TOKENS, shape.width)
    by_head = samples.random(NUM_TOKENS, 2, shape.width) * 256
    weight = samples.random(shape.width)
    bound = kernel(samples.put(weight), _EPSILON)
    normed, total = bound.add_and_norm(samples.put(x), samples.put(residual))
    strided, _ = samples.put_side_by_side((by_head, -by_head), 1)
    return [
        (bound.norm(samples.put(by_head)), _reference(by_head, 1 + weight)),
        (bound.norm(strided), _reference(by_head, 1 + weight)),
        (normed, _reference(x + residual, 1 + weight)),
        (total, x + residual),
    ]


def _gemma_shape(model: SampleModel) -> RowShape | None:
    return model.hidden if model.mamba and model.mamba.delta_rule else None  # as in Qwen3-Next


RMS_NORM = Op[RowShape, RMSNormKernel](
    role="rms_norm",
    native=lambda resolver, shape: _native,
    trial=_trial,
    selftest_shape=lambda model: model.hidden,
    native_allows_graphs=True,
)
ADD_RMS_NORM = Op[RowShape, AddRMSNormKernel](
    role="add_rms_norm",
    native=lambda resolver, shape: _native_add,
    trial=_trial_add,
    selftest_shape=lambda model: model.hidden,
    native_allows_graphs=True,
)
GEMMA_RMS_NORM = Op[RowShape, GemmaNormKernel](
    role="gemma_rms_norm",
    native=_native_gemma,
    trial=_trial_gemma,
    selftest_shape=_gemma_shape,
    native_allows_graphs=True,
)
