"""Defines the product with an unquantized weight. Its shape is that of the input."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.op import Op, Outcome
from ascend_overlay.devices.ops.samples import NUM_TOKENS, Samples
from ascend_overlay.devices.shapes import RowShape, Scheme

_OUTPUTS = 48  # in the trial


class LinearKernel(NamedTuple):
    prepack: Callable[[Tensor], Tensor]  # lays a weight out for `apply`, once
    apply: Callable[[Tensor, Tensor, Tensor | None], Tensor]  # (x, prepacked weight, bias)


def _trial(samples: Samples, shape: RowShape, kernel: LinearKernel) -> Outcome:
    x = samples.random(NUM_TOKENS, shape.width)
    weight = samples.random(_OUTPUTS, shape.width) / 16  # so that the bias counts for something
    bias = samples.random(_OUTPUTS)
    prepacked = kernel.prepack(samples.put(weight))
    return [
        (kernel.apply(samples.put(x), prepacked, samples.put(bias)), x @ weight.T + bias),
        (kernel.apply(samples.put(x[:1]), prepacked, None), x[:1] @ weight.T),
    ]


LINEAR = Op[RowShape, LinearKernel](
    role=Scheme.FLOAT.value,
    native=lambda resolver, shape: LinearKernel(Tensor.detach, functional.linear),
    trial=_trial,
    selftest_shape=lambda model: model.hidden,
    native_allows_graphs=True,
)
