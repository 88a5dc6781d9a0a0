"""Chooses the kernel of each aten operator, and registers it with torch."""

from collections.abc import Iterator

import torch
from torch._ops import OpOverload

from ascend_overlay.simulator.aten import allocations, copies, views
from ascend_overlay.simulator.aten.compute import Fill, Operator
from ascend_overlay.simulator.aten.matmul import MATMULS, Matmul
from ascend_overlay.simulator.recording import recorded
from ascend_overlay.simulator.refusals import named

# torch withdraws a library's kernels when the library is collected.
_LIBRARY = torch.library.Library("aten", "IMPL")


def register() -> None:
    """Register a kernel for every aten operator on the simulated device."""
    kernels = {op: _kernel_for(op) for op in _operators_with_cpu_kernels()}
    kernels |= {op: recorded(kernel) for op, kernel in copies.KERNELS.items()}
    kernels |= allocations.KERNELS | views.KERNELS
    for op, kernel in kernels.items():
        _LIBRARY.impl(op, named(op._schema.name, kernel), "PrivateUse1")
    # torch resolves a lazy conjugate or negation by copying, so a copy must not ask it to.
    for key in ("Conjugate", "Negative"):
        _LIBRARY.impl("_copy_from", torch.library.fallthrough_kernel, key)


def _kernel_for(op: OpOverload) -> views.Kernel:
    name = op._schema.name
    if op.is_view or name == "aten::is_set_to":
        return views.borrowed(op)
    if name in MATMULS:
        return recorded(Matmul(op).run)
    if name in ("aten::zero_", "aten::fill_"):
        return recorded(Fill(op).run)
    return recorded(Operator(op).run)


def _operators_with_cpu_kernels() -> Iterator[OpOverload]:
    """Yield the operators that need a kernel. torch builds all others out of these."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("aten::") or has_kernel(name, "CompositeImplicitAutograd"):
            continue
        if has_kernel(name, "CPU"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")
    # A composite, but one that picks its kernel by device and has none for ours.
    yield torch.ops.aten.convolution.default
