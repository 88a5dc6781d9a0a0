"""Finds the kernels that the modules of `kernels/` declare with `@kernel`.

Importing this module does not import torch.
"""

import ast
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ascend_overlay.simulator import kernels
from ascend_overlay.simulator.chips import CHIPS

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class KernelSpec:
    """Describes one simulated torch_npu operator."""

    function: Callable[..., Any]
    chips: tuple[str, ...]
    misreads: str | None
    launches: bool = True
    out: Callable[..., Any] | None = None


_KERNELS: dict[str, KernelSpec] = {}
_DECORATORS = ("kernel(", "host_function(")


def kernel(*chips: str, misreads: str | None) -> Callable[[Function], Function]:
    """Declare a function as the torch_npu operator of the same name, on these chips.

    `misreads` names the input whose last 16 values are lost when ASCEND_OVERLAY_SIM_WRONG_OPS
    lists the kernel. It is None for a kernel that computes nothing.
    """

    def declare(function: Function) -> Function:
        name = function.__name__
        if not chips or not set(chips) <= CHIPS.keys():
            raise ValueError(f"{name} names the chips {chips}. Allowed: {', '.join(CHIPS)}.")
        if misreads is not None and misreads not in inspect.signature(function).parameters:
            raise ValueError(f"{name} has no parameter {misreads!r} to misread.")
        _KERNELS[name] = KernelSpec(function, chips, misreads)
        return function

    return declare


def out_overload(operator: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare a function as `operator.out`. It is counted, missing and wrong as `operator` is."""

    def declare(function: Function) -> Function:
        _KERNELS[operator.__name__] = replace(_KERNELS[operator.__name__], out=function)
        return function

    return declare


def host_function(*chips: str) -> Callable[[Function], Function]:
    """Declare a function of torch_npu's that launches nothing, so no graph records it."""

    def declare(function: Function) -> Function:
        name = kernel(*chips, misreads=None)(function).__name__
        _KERNELS[name] = replace(_KERNELS[name], launches=False)
        return function

    return declare


def load_kernels() -> dict[str, KernelSpec]:
    """Import every kernel module, and return the kernels by name."""
    for path in _kernel_files():
        importlib.import_module(f"{kernels.__name__}.{path.stem}")
    return dict(_KERNELS)


def kernel_names() -> set[str]:
    """Return the kernels' names, read from their source.

    The modules can be imported only once torch's spare backend has been renamed to `npu`. That
    cannot be undone, so the settings are checked against these names first.
    """
    return {
        node.name
        for path in _kernel_files()
        for node in ast.parse(path.read_bytes()).body
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(each).startswith(_DECORATORS) for each in node.decorator_list)
    }


def _kernel_files() -> list[Path]:
    return sorted(Path(kernels.__file__).parent.glob("[!_.]*.py"))
