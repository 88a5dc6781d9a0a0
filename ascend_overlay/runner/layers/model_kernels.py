"""Holds a model's kernels for norms, SwiGLU and the rotary embedding.

vLLM and transformers call these as functions that are not given the layer, or on a layer that
several models share. So they are bound to the model, and found by their shape while it runs.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from ascend_overlay.devices.op import K, KernelUser, Op, Resolver, S, Shape
from ascend_overlay.devices.ops.activation import SWIGLU
from ascend_overlay.devices.ops.mrope import MROPE, RopeShape
from ascend_overlay.devices.ops.norm import ADD_RMS_NORM, RMS_NORM
from ascend_overlay.devices.ops.rotary import ROTARY
from ascend_overlay.devices.shapes import AttentionShape, RowShape

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase

Key = tuple[Op, Shape]


class ModelKernels:
    """Resolves those operators at each shape that one model's layers have."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, resolver: Resolver) -> None:
        self._kernels: dict[Key, object] = {
            (op, shape): resolver.resolve(op, shape)
            for layer in model.modules()
            for op, shape in _needs(layer, dtype)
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


def find_kernel(op: Op[S, K], shape: S) -> K | None:
    """Return the running model's kernel. With none for this shape, vLLM's own code must serve."""
    current = _CURRENT.get()
    return current.find((op, shape)) if current else None  # type: ignore[return-value]


def once_per_forward_pass(key: Hashable, build: Callable[[], K]) -> K:
    """Return what `build` gives. The first layer that asks builds it, and the others share it."""
    current = _CURRENT.get()
    shared = current.shared if current else {}
    if key not in shared:
        shared[key] = build()
    return shared[key]  # type: ignore[return-value]


def rope_shape(layer: "RotaryEmbeddingBase", heads: AttentionShape) -> RopeShape:
    """Return the shape of one of vLLM's rotary layers, when it rotates these heads."""
    shape = RopeShape.of(heads, layer.rotary_dim, layer.is_neox_style)
    if sections := getattr(layer, "mrope_section", None):
        return shape._replace(sections=tuple(sections), interleaved=layer.mrope_interleaved)
    return shape


def _needs(layer: nn.Module, dtype: torch.dtype) -> Iterator[Key]:
    """Yield each operator that a layer calls, with its shape."""
    # Not at the top: this module is imported while vLLM's layers are.
    from vllm.model_executor.layers.activation import SiluAndMul
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.linear import MergedColumnParallelLinear
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbeddingBase

    weight = getattr(layer, "weight", None)
    is_norm = "RMSNorm" in type(layer).__name__  # they have no common base
    if is_norm and weight is not None and not isinstance(layer, KernelUser):
        yield RMS_NORM, RowShape(dtype, len(weight))
        yield ADD_RMS_NORM, RowShape(dtype, len(weight))
    # vLLM's attention modules hold these two. The first does not know the head counts.
    rope, attn = getattr(layer, "rotary_emb", None), getattr(layer, "attn", None)
    if isinstance(rope, RotaryEmbeddingBase) and isinstance(attn, Attention):
        shape = rope_shape(rope, _heads(attn, dtype))
        if rope.head_size == attn.head_size and not shape.is_plain:
            yield MROPE, shape
    if isinstance(layer, Attention):
        yield ROTARY, _heads(layer, dtype)
    for child in layer.children():
        # The Transformers backend puts the activation within a wrapper.
        if isinstance(child, MergedColumnParallelLinear) and any(
            isinstance(each, SiluAndMul) for each in layer.modules()
        ):
            yield SWIGLU, RowShape(dtype, child.output_size_per_partition)


def _heads(layer: "Attention", dtype: torch.dtype) -> AttentionShape:
    return AttentionShape(dtype, layer.num_heads, layer.num_kv_heads, layer.head_size)
