"""Turns a call that breaks one of the chip's rules into an error that names the operator."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Refusal(RuntimeError):
    """Reports a broken rule, from code that does not know which operator it is serving."""


def require(condition: object, rule: str) -> None:
    """Raise Refusal with the text `rule`, unless the condition holds."""
    if not condition:
        raise Refusal(rule)


def named(operator: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that a Refusal becomes a RuntimeError with the operator's name."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Refusal as refusal:
            raise RuntimeError(f"{operator}: {refusal} (simulated NPU)") from None

    return call


def names_refusals(function: Function) -> Function:
    """Decorate a function of torch_npu's, so that its refusals carry its name."""
    return cast(Function, named(function.__name__, function))
