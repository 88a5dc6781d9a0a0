"""Provides integer arithmetic to the packages that must not import vLLM's."""

from typing import TypeVar

import numpy as np

Integers = TypeVar("Integers", int, np.ndarray)


def cdiv(dividend: Integers, divisor: int | Integers) -> Integers:
    """Divide, and round up."""
    return -(-dividend // divisor)


def round_up(value: Integers, multiple: int) -> Integers:
    """Return the least multiple of `multiple` that is not below `value`."""
    return cdiv(value, multiple) * multiple
