"""Switches the simulator to shapes only: it checks calls and counts memory, and values are made up.

Beside `NoArithmetic`, this has two shortcuts. A call of an operator that equals an earlier
one, in all but its weights and activations, is answered from that one. And an operator's loop over
tokens or experts takes only its last turn. Both leave the counts of bytes short, so a step is
counted with `CARD.takes_shortcuts` off.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from ascend_overlay.simulator import memory, traffic
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.no_arithmetic import LARGE, NoArithmetic, untouched_zeros
from ascend_overlay.simulator.recording import map_only

T = TypeVar("T")

_INDICES = (torch.int32, torch.int64)
_HALVES = (torch.float16, torch.bfloat16)
_MOST_KEPT = 2**16  # values of a result in floats. Zeros stand for a larger one.
_ANSWERS: dict[Hashable, Any] = {}


def begin() -> None:
    """Run on shapes only from now on, in the calling thread."""
    CARD.has_values, CARD.takes_shortcuts = False, True
    NoArithmetic().__enter__()


@contextmanager
def computing() -> Iterator[None]:
    """Compute real values within a `with` block, from tensors that are made in it."""
    before = CARD.has_values, CARD.takes_shortcuts
    CARD.has_values, CARD.takes_shortcuts = True, False
    try:
        with _disable_current_modes():
            yield
    finally:
        CARD.has_values, CARD.takes_shortcuts = before


def turns(items: Sequence[T]) -> Sequence[T]:
    """Return the turns that an operator's loop must take: all, or with shortcuts the last.

    The loop must write into a result that is whole before it starts, or the shape would change.
    """
    return items[-1:] if CARD.takes_shortcuts else items


def is_on_activations(args: Any, kwargs: dict[str, Any]) -> bool:
    """Tell whether an aten operator works on the model's 16-bit values, which steer nothing."""
    given = traffic.device_tensors([args, list(kwargs.values())])
    # An empty tensor may be an output that the operator is to size.
    return any(x.dtype in _HALVES for x in given) and all(x.numel() for x in given)


def answer(name: str, launch: Callable[[], Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Return the result of `launch`, which is called only if no equal call has been checked."""
    given = traffic.device_tensors([args, list(kwargs.values())])
    with torch._C._DisableTorchDispatch():
        key = name, _signature(args), _signature(tuple(kwargs.items()))
        if key in _ANSWERS:
            traffic.launched(name, [])
            return map_only(_Result, lambda kept: kept.again(given), _ANSWERS[key])
    result = launch()
    with torch._C._DisableTorchDispatch():
        _ANSWERS[key] = map_only(Tensor, lambda x: _Result.of(x, given), result)
    return result


@dataclass(frozen=True)
class _Result:
    """Describes a tensor that an operator has returned."""

    argument: int | None  # its place among the device arguments, if it is one
    outline: Tensor
    nbytes: int
    values: Tensor | None

    @classmethod
    def of(cls, tensor: Tensor, given: list[Tensor]) -> "_Result":
        argument = next((n for n, x in enumerate(given) if x is tensor), None)
        outline = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta"
        )
        is_kept = tensor.numel() < (LARGE if tensor.dtype in _INDICES else _MOST_KEPT)
        values = memory.host_alias(tensor).clone() if is_kept and argument is None else None
        return cls(argument, outline, tensor.untyped_storage().nbytes(), values)

    def again(self, given: list[Tensor]) -> Tensor:
        if self.argument is not None:
            return given[self.argument]
        if self.values is not None:
            return memory.adopt(self.values.clone())
        zeros = untouched_zeros(self.nbytes, self.outline.dtype)
        return memory.adopt(zeros.as_strided(self.outline.shape, self.outline.stride()))


def _signature(value: Any) -> Hashable:
    """Return all that an operator's checks and the shapes of its results can depend on."""
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    if not isinstance(value, Tensor):
        return value
    layout = None if value.is_cpu else memory.allocation_of(value).nz
    numbers = None
    if value.dtype in _INDICES and value.numel() < LARGE:  # such as lengths and block tables
        numbers = hash((value if value.is_cpu else memory.host_alias(value)).numpy().tobytes())
    return value.shape, value.stride(), value.dtype, value.is_cpu, layout, numbers
