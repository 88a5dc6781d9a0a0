"""Defines the record of an operator, and the table in which a device offers kernels for one.

A layer asks a `Resolver` for an operator at a shape. It gets the first of the device's candidates
that agrees with the operator's reference, or else plain torch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, NamedTuple, Protocol, TypeVar, cast

import torch
from torch import Tensor, nn

from ascend_overlay.devices.shapes import SampleModel

if TYPE_CHECKING:
    from ascend_overlay.devices.interface import Device
    from ascend_overlay.devices.ops.samples import Samples

NATIVE = "torch"  # the name of the last candidate
# Of the largest expected value. About ten roundings in a 16-bit type; float32 leaves more room,
# as long sums come out differently in another order.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}

Outcome = list[tuple[Tensor, Tensor]]  # what a kernel gave, each beside the reference's result


class Shape(Hashable, Protocol):
    @property
    def dtype(self) -> torch.dtype: ...


S = TypeVar("S", bound=Shape)
K = TypeVar("K")


class Candidate(NamedTuple, Generic[K]):
    """Names one way to compute an operator."""

    name: str
    kernel: K
    documented: bool = True  # False for sizes on which the maker is silent: the trial decides


def tolerance_of_dtype(shape: Shape) -> float:
    """Return the error that rounding in the shape's dtype explains."""
    return TOLERANCE[shape.dtype]


@dataclass(frozen=True, eq=False, kw_only=True)
class Op(Generic[S, K]):
    """Describes an operator, whose shapes are of type S and whose kernels are of type K."""

    role: str  # its name in the log and in `selftest`
    # Builds the kernel in plain torch. It may ask the resolver for other operators.
    native: Callable[["Resolver", S], K]
    # Runs a kernel on small inputs, beside a float32 reference that shares no code with any kernel.
    trial: Callable[["Samples", S, K], Outcome]
    # Its shape in one of `selftest`'s models, or None if that model does not need it.
    selftest_shape: Callable[[SampleModel], S | None]
    tolerance: Callable[[S], float] = tolerance_of_dtype
    # Whether a decode step may be captured while plain torch serves this operator: either it
    # reads no number on the host, which a graph would freeze, or no graph ever runs it.
    native_allows_graphs: bool = False
    # Whether a device with no candidate of its own goes without the operator.
    optional: bool = False

    def candidates(self, resolver: "Resolver", shape: S) -> list[Candidate[K]]:
        """Return the ways to compute it on the resolver's device, best first."""
        own = resolver.device.candidates(self, shape)
        return [*own, Candidate(NATIVE, self.native(resolver, shape))]


class Resolver(Protocol):
    """Chooses the kernel that serves an operator at a shape."""

    @property
    def device(self) -> "Device": ...

    def resolve(self, op: Op[S, K], shape: S) -> K: ...


class KernelUser(ABC):
    """Marks a layer, attention implementation or quantization method that runs our kernels."""

    @abstractmethod
    def bind_kernels(self, layer: nn.Module, resolver: Resolver) -> None:
        """Resolve each operator that `layer` needs and keep the result, once its weights are in."""


Offer = Callable[["Device", S], list[Candidate[K]]]


class CandidateTable:
    """Holds, by operator, the functions that list a device's candidates for a shape."""

    def __init__(self) -> None:
        self._offers: dict[str, object] = {}

    def offer(self, *ops: Op[S, K]) -> Callable[[Offer[S, K]], Offer[S, K]]:
        """Return a decorator that enters a function for these operators."""

        def enter(function: Offer[S, K]) -> Offer[S, K]:
            self._offers |= {op.role: function for op in ops}
            return function

        return enter

    def candidates(self, device: "Device", op: Op[S, K], shape: S) -> list[Candidate[K]]:
        function = cast("Offer[S, K] | None", self._offers.get(op.role))
        return function(device, shape) if function else []
