"""Calls of torch_npu's operators as plain data, and recording them in the simulator."""

import functools
import inspect
from typing import NamedTuple

import torch

ANY = "any result"


class TensorSpec(NamedTuple):
    shape: tuple
    strides: tuple
    dtype: torch.dtype
    place: str  # "host", "ND" or "NZ"
    values: tuple | None = None  # of lengths on the host, which torch_npu reads


class Call(NamedTuple):
    name: str
    args: tuple
    keywords: tuple  # of (name, value)
    result: object  # as `outline` gives it


def map_nested(function, value):
    if type(value) in (list, tuple, torch.Size):
        return tuple(map_nested(function, element) for element in value)
    return function(value)


def outline(result):
    """The shapes and dtypes of a result's tensors."""
    return map_nested(lambda x: (tuple(x.shape), x.dtype) if torch.is_tensor(x) else x, result)


def record():
    """From now on, each distinct call in this process is added to the set returned."""
    import torch_npu

    calls, format_of = set(), torch_npu.get_npu_format

    def describe(value):
        if isinstance(value, torch.device):  # pytest's own torch may not know an npu
            return str(value)
        if not torch.is_tensor(value):
            return value
        layout = tuple(value.shape), value.stride(), value.dtype
        if not value.is_cpu:
            return TensorSpec(*layout, "NZ" if format_of(value) == 29 else "ND")
        values = None if value.is_floating_point() else tuple(value.flatten().tolist())
        return TensorSpec(*layout, "host", values)

    def recording(name, operator):
        @functools.wraps(operator)
        def call(*args, **keywords):
            arguments = map_nested(describe, (args, list(keywords.items())))
            result = operator(*args, **keywords)
            # A workspace's size is CANN's choice.
            calls.add(Call(name, *arguments, ANY if "workspace" in name else outline(result)))
            return result

        if hasattr(operator, "out"):
            call.out = recording(f"{name}.out", operator.out)
        return call

    for name, operator in inspect.getmembers(torch_npu, inspect.isfunction):
        setattr(torch_npu, name, recording(name, operator))
    return calls
