"""Prints a figure beside its target."""

import statistics
from collections.abc import Sequence


def report(figure: str, found: str, target: str, met: bool) -> None:
    print(f"{figure}: {found} (target: {target}; {'met' if met else 'MISSED'})", flush=True)


def ratios(over: Sequence[float], under: Sequence[float]) -> tuple[float, str]:
    """The median over the rounds, and that with the lowest and the highest as text."""
    each = [a / b for a, b in zip(over, under, strict=True)]
    median = statistics.median(each)
    return median, f"{median:.2f} ({min(each):.2f} to {max(each):.2f})"
