"""How a broken rule becomes an error that names the operator."""

import functools
from collections.abc import Callable
from typing import Any


class Refusal(RuntimeError):
    """A broken rule, raised by code that does not know which operator it is serving."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise Refusal(rule)


def named(operator: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Put the operator's name on whatever `function` refuses."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Refusal as refusal:
            raise RuntimeError(f"{operator}: {refusal} (simulated NPU)") from None

    return call
