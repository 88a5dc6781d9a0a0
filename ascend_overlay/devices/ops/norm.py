"""Defines the RMS norm, alone and after a residual sum."""

from collections.abc import Callable

from torch import Tensor

from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.op import Op, Outcome
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import RowShape

# (x, weight, epsilon)
RMSNormKernel = Callable[[Tensor, Tensor, float], Tensor]
# (x, residual, weight, epsilon) -> (the sum normed, the sum)
AddRMSNormKernel = Callable[[Tensor, Tensor, Tensor, float], Pair]

_EPSILON = 0.25  # large enough that ignoring it shows
_LARGEST_HEAD = 256


def _native(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.float()  # squares overflow float16
    scale = wide.square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
    return (wide * scale).to(x.dtype).mul_(weight)


def _native_add(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> Pair:
    total = x + residual
    return _native(total, weight, epsilon), total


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
    return outcome


def _trial_add(samples: Samples, shape: RowShape, kernel: AddRMSNormKernel) -> Outcome:
    x, residual = samples.random(2, NUM_TOKENS, shape.width)
    weight = samples.random(shape.width)
    normed, total = kernel(samples.put(x), samples.put(residual), samples.put(weight), _EPSILON)
    return [(normed, _reference(x + residual, weight)), (total, x + residual)]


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
