"""Holds a model's kernels for norms, SwiGLU and the rotary embedding.

vLLM and transformers call these as functions that are not given the layer, or on a layer that
several models share. So they are bound to the model, and found by their shape while it runs.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import torch
from torch import nn

from ascend_overlay.devices.op import Op, Resolver
from ascend_overlay.devices.ops.activation import SWIGLU
from ascend_overlay.devices.ops.norm import ADD_RMS_NORM, RMS_NORM
from ascend_overlay.devices.ops.rotary import ROTARY
from ascend_overlay.devices.shapes import RowShape

K = TypeVar("K")
Key = tuple[Op, torch.dtype, int]  # an operator, with the dtype and width of its input


class ModelKernels:
    """Resolves those operators at each width that one model's layers have."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, resolver: Resolver) -> None:
        self._kernels: dict[Key, object] = {
            (op, dtype, width): resolver.resolve(op, RowShape(dtype, width))
            for layer in model.modules()
            for op, width in _needs(layer)
        }

    def in_use(self) -> AbstractContextManager[None]:
        """Make these the kernels that `find_kernel` gives, for one forward pass."""
        return forward_pass(self._kernels.get)


class _ForwardPass(NamedTuple):
    find: Callable[[Key], object]
    shared: dict[Hashable, object]


_CURRENT: ContextVar[_ForwardPass | None] = ContextVar("forward_pass", default=None)


@contextmanager
def forward_pass(find: Callable[[Key], object]) -> Iterator[None]:
    """Let `find` answer `find_kernel` within the body."""
    token = _CURRENT.set(_ForwardPass(find, shared={}))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def find_kernel(op: Op[RowShape, K], dtype: torch.dtype, width: int) -> K | None:
    """Return the running model's kernel. With none for this shape, vLLM's own code must serve."""
    current = _CURRENT.get()
    return current.find((op, dtype, width)) if current else None  # type: ignore[return-value]


def once_per_forward_pass(key: Hashable, build: Callable[[], K]) -> K:
    """Return what `build` gives. The first layer that asks builds it, and the others share it."""
    current = _CURRENT.get()
    shared = current.shared if current else {}
    if key not in shared:
        shared[key] = build()
    return shared[key]  # type: ignore[return-value]


def _needs(layer: nn.Module) -> Iterator[tuple[Op, int]]:
    """Yield each operator that a layer calls, with the width of its input."""
    # Not at the top: this module is imported while vLLM's layers are.
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase

    weight = getattr(layer, "weight", None)
    if "RMSNorm" in type(layer).__name__ and weight is not None:  # they have no common base
        yield RMS_NORM, len(weight)
        yield ADD_RMS_NORM, len(weight)
    # A model on the Transformers backend rotates in its own code, before vLLM's attention layer.
    if isinstance(layer, RotaryEmbeddingBase | Attention):
        yield ROTARY, layer.head_size
    for child in layer.children():
        # The Transformers backend puts the activation within a wrapper.
        if isinstance(child, MergedColumnParallelLinear) and any(
            isinstance(each, SiluAndMul) for each in layer.modules()
        ):
            yield SWIGLU, child.output_size_per_partition
