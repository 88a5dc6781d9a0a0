"""Times a kernel on the inputs of its trial, without the trial's own copies and reference."""

from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import TypeVar, cast

import torch

from ascend_overlay.devices.interface import Device

T = TypeVar("T")

_MAX_ROUNDS = 20
_ENOUGH_SECONDS = 0.02  # after which a slow kernel gets no further round


class KernelCalls:
    """Notes the calls that a trial makes to a kernel, and makes them again under a clock.

    Only what a layer calls in every step counts: not laying out a weight, nor the call that
    prepares a step and returns the function for its layers.
    """

    def __init__(self) -> None:
        self._calls: list[Callable[[], object]] = []

    def watched(self, kernel: T) -> T:
        """Return a kernel, which is a function or a named tuple of them, that notes its calls."""
        if callable(kernel):
            return cast(T, partial(self._call, kernel))
        if not _is_kernel(kernel):
            return kernel
        fields = kernel._asdict().items()  # type: ignore[attr-defined]
        steps = {name: self.watched(x) for name, x in fields if not name.startswith("prepack")}
        return cast(T, kernel._replace(**steps))  # type: ignore[attr-defined]

    @torch.inference_mode()
    def seconds(self, device: Device) -> float | None:
        """Return the median time of all the calls, if any. The trial itself was their warm-up."""
        if not self._calls:
            return None
        rounds: list[float] = []
        device.synchronize()
        while len(rounds) < _MAX_ROUNDS and sum(rounds) < _ENOUGH_SECONDS:
            start = perf_counter()
            for call in self._calls:
                call()
            device.synchronize()  # a card returns before it has run them
            rounds.append(perf_counter() - start)
        return median(rounds)

    def _call(self, function: Callable[..., object], *args: object, **kwargs: object) -> object:
        before = len(self._calls)
        result = function(*args, **kwargs)
        if _is_kernel(result):
            return self.watched(result)
        # This takes the place of any calls that it made itself.
        self._calls[before:] = [partial(function, *args, **kwargs)]
        return result


def _is_kernel(value: object) -> bool:
    is_named_tuple = isinstance(value, tuple) and hasattr(value, "_fields")
    return callable(value) or (is_named_tuple and all(map(callable, cast(tuple, value))))
