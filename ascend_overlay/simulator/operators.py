"""Builds the functions of the simulated `torch_npu` module."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from ascend_overlay.simulator import formats, memory, shapes_only, traffic
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.kernel_registry import KernelSpec, load_kernels
from ascend_overlay.simulator.recording import recorded
from ascend_overlay.simulator.refusals import Refusal, named, require
from ascend_overlay.simulator.settings import MISSING_OPS

Function = Callable[..., Any]
Input = TypeVar("Input", torch.Tensor, list[torch.Tensor])


def npu_fusion_attention(*args: Any, **kwargs: Any) -> NoReturn:
    """Raise an error. The name exists as transformers imports it from any torch_npu."""
    raise Refusal("this operator is not simulated")


def exported() -> dict[str, Function]:
    """Return the functions of `torch_npu`, by name."""
    functions: list[Function] = [
        recorded(formats.copy_memory_),
        formats.empty_with_format,
        formats.get_npu_format,
        formats.npu_change_data_ptr,
        recorded(formats.npu_format_cast),
        npu_fusion_attention,
        *map(_operator, load_kernels().values()),
    ]
    return {function.__name__: named(function.__name__, function) for function in functions}


def _operator(spec: KernelSpec) -> Function:
    """Return a kernel as torch_npu exports it, with its `out` overload if it has one."""
    operator = _launcher(spec, spec.function)
    if spec.out:
        vars(operator)["out"] = named(operator.__name__, _launcher(spec, spec.out))
    return operator


def _launcher(spec: KernelSpec, kernel: Function) -> Function:
    """Wrap a kernel to check that it is available, inject faults, and count its launches."""
    name = spec.function.__name__
    parameters = list(inspect.signature(kernel).parameters)

    def run(args: Any, kwargs: dict[str, Any]) -> Any:
        traffic.begin_kernel()
        result = kernel(*args, **kwargs)
        if spec.launches:
            named_args = zip(parameters, args, strict=False)
            traffic.end_kernel(name, [*named_args, *kwargs.items()], result)
        return result

    @functools.wraps(kernel)
    def launch(*args: Any, **kwargs: Any) -> Any:
        require(CARD.chip.name in spec.chips, f"the {CARD.chip.device_name} lacks this operator")
        if name in CARD.settings.missing_ops:
            raise Refusal(
                f"the installed kernel library lacks this operator, as {MISSING_OPS} says"
            )
        # Under a caller's `with torch.device("npu")`, our temporaries would land on the device.
        with torch._C.DisableTorchFunction():
            if name in CARD.settings.wrong_ops and spec.misreads:
                given = inspect.signature(kernel).bind(*args, **kwargs).arguments
                given[spec.misreads] = _without_last_tile(given[spec.misreads])
                args, kwargs = (), given
            if CARD.takes_shortcuts and spec.launches:
                return shapes_only.answer(name, lambda: run(args, kwargs), args, kwargs)
            return run(args, kwargs)

    return recorded(launch) if spec.launches else launch


def _without_last_tile(argument: Input) -> Input:
    """Return a copy of an input, or of a list's first tensor, with its last 16 values zeroed."""
    if isinstance(argument, list):
        return [_without_last_tile(argument[0])]
    values = memory.host_alias(argument).clone(memory_format=torch.contiguous_format)
    values.view(-1)[-16:] = 0
    return memory.adopt(values)
