"""Supplies what torch expects a device to provide in C++, which one written in Python cannot.

Left alone, each of these raises or crashes the process, though it works with the real torch_npu.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.jit._builtins import _register_builtin
from torch.types import Device
from torch.utils._device import _device_constructors

from ascend_overlay.simulator import memory, npu, pinned, streams


def fill() -> None:
    """Patch `torch.accelerator`, storages, generators and pinning to work with the device."""
    _provide_accelerator()
    _provide_storages()
    _provide_generators()
    _provide_pinned_memory()
    torch.Tensor.record_stream = streams.record_stream  # type: ignore[assignment, method-assign]


def _provide_accelerator() -> None:
    """Replace what `torch.accelerator` calls, so that names already imported from it work too."""
    bindings = {
        "emptyCache": npu.empty_cache,
        "emptyHostCache": npu.empty_cache,
        "getDeviceStats": npu.memory_stats_as_nested_dict,
        "getMemoryInfo": npu.mem_get_info,
        "isAllocatorInitialized": npu.is_initialized,
        "resetAccumulatedStats": lambda device: None,
        "resetPeakStats": npu.reset_peak_memory_stats,
        "setDeviceIndex": npu.set_device,
        "synchronizeDevice": npu.synchronize,
    }
    for name, function in bindings.items():
        setattr(torch._C, f"_accelerator_{name}", function)


def _provide_storages() -> None:
    """Let `deepcopy` and unpickling create device storages, though there is no allocator."""
    storage_class: Any = torch.UntypedStorage
    stock_new = storage_class.__new__
    stock_clone = storage_class.clone

    def new(cls: type, *args: Any, **kwargs: Any) -> torch.UntypedStorage:
        if _is_npu(kwargs.get("device")):
            return memory.device_storage(stock_new(cls, *args, device=memory.CPU))
        return stock_new(cls, *args, **kwargs)

    def clone(storage: torch.UntypedStorage) -> torch.UntypedStorage:
        if not _is_npu(storage.device):
            return stock_clone(storage)
        allocation = memory.allocation_behind(storage)
        return memory.device_storage(stock_clone(allocation.host), allocation.nz)

    storage_class.__new__ = staticmethod(new)
    storage_class.clone = clone


def _provide_generators() -> None:
    """Make `torch.Generator("npu")` give a host generator, which the device's operators accept."""
    stock = torch.Generator

    class AnyGenerator(type(stock)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, stock)

    class Generator(stock, metaclass=AnyGenerator):  # type: ignore[misc, valid-type]
        # Where pickle will look for the class.
        __module__ = "torch"
        __qualname__ = "Generator"

        def __new__(cls, device: Device = "cpu") -> Any:
            return stock(memory.CPU if _is_npu(device) else device)

    vars(torch)["Generator"] = Generator


def _provide_pinned_memory() -> None:
    """Make `Tensor.pin_memory` and the common factories' `pin_memory=True` work."""
    for method in (pinned.is_pinned, pinned.pin_memory):
        setattr(torch.Tensor, method.__name__, method)
    _device_constructors()  # `with torch.device(...)` caches the factories, and must get the stock
    for name in ("empty", "empty_like", "full", "ones", "tensor", "zeros", "zeros_like"):
        factory = _pinning(getattr(torch, name), poisons=name.startswith("empty"))
        factory.__qualname__ = name  # where pickle will look for it
        _register_builtin(factory, f"aten::{name}")
        setattr(torch, name, factory)


def _pinning(stock: Callable[..., torch.Tensor], poisons: bool) -> Callable[..., torch.Tensor]:
    @functools.wraps(stock)
    def factory(*args: Any, pin_memory: bool | None = False, **options: Any) -> torch.Tensor:
        tensor = stock(*args, **options)
        if pin_memory:
            pinned.pin(tensor)
        return memory.poison(tensor) if pin_memory and poisons else tensor

    return factory


def _is_npu(device: Device) -> bool:
    return device is not None and torch.device(device).type == "npu"
