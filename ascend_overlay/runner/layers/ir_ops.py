"""Wraps the running model's kernels in the forms that vLLM's and transformers' layers call.

vLLM compares each operator's parameter names and annotations with its own, so they must stay. It
calls an implementation only if the `takes_` function beside it agrees.
"""

import math
from collections.abc import Callable, Hashable
from functools import lru_cache, partial

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import Pair
from ascend_overlay.devices.op import K
from ascend_overlay.devices.ops.mrope import MROPE, RopeShape, Rotate
from ascend_overlay.devices.ops.norm import ADD_RMS_NORM, RMS_NORM
from ascend_overlay.devices.ops.rotary import ROTARY, RotaryKernel, cos_and_sin
from ascend_overlay.devices.shapes import AttentionShape, RowShape
from ascend_overlay.runner.layers.model_kernels import find_kernel, once_per_forward_pass


def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    assert weight is not None
    kernel = find_kernel(RMS_NORM, _row_shape(x.dtype, weight.shape))
    assert kernel is not None
    return kernel(x, weight, epsilon)


def takes_rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    if weight is None or weight.dtype != x.dtype or variance_size is not None:
        return False
    return find_kernel(RMS_NORM, _row_shape(x.dtype, weight.shape)) is not None


def add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    assert weight is not None
    kernel = find_kernel(ADD_RMS_NORM, _row_shape(x.dtype, weight.shape))
    assert kernel is not None
    return kernel(x, x_residual, weight, epsilon)


def takes_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return takes_rms_norm(x, weight, epsilon, variance_size)  # a norm resolves both


@lru_cache  # as each norm of an eager step asks twice
def _row_shape(dtype: torch.dtype, weight_shape: torch.Size) -> RowShape:
    return RowShape(dtype, int(weight_shape[0]))


def rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    """Rotate `query` and `key`, which it may overwrite."""
    rotate = _find_rotate(positions, query, key, head_size, cos_sin_cache, is_neox)
    assert rotate is not None
    return rotate(query, key)


def takes_rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> bool:
    if key is None or cos_sin_cache.dtype != query.dtype:
        return False
    return _find_rotate(positions, query, key, head_size, cos_sin_cache, is_neox) is not None


def _find_rotate(
    positions: Tensor, query: Tensor, key: Tensor, head_size: int, table: Tensor, is_neox: bool
) -> Rotate | None:
    """Return the function that rotates such tensors. Layers of equal sizes look it up once."""

    def find() -> Rotate | None:
        heads = count_heads(query, key, head_size)
        shape = RopeShape.of(heads, int(table.shape[-1]), is_neox)
        if not shape.is_plain:
            rotate = partial(rotate_by_shape, shape, positions, cos_sin_cache=table)
            return rotate if serves_rope(shape, table) else None
        if (kernel := find_kernel(ROTARY, heads)) is None:
            return None
        angles = _once_for(
            "angles",
            positions,
            table,
            lambda: cos_and_sin(table.index_select(0, positions.flatten())),
        )
        by_head = (1, angles[0].shape[1], -1, head_size)
        return partial(_rotate_whole_heads, kernel, by_head, angles)

    # While the host traces, a size is a tensor and equals no other. Each layer then looks again.
    return _once_for((query.shape, key.shape, head_size, is_neox), positions, table, find)


def _rotate_whole_heads(
    kernel: RotaryKernel, by_head: tuple[int, ...], angles: Pair, query: Tensor, key: Tensor
) -> Pair:
    new_query, new_key = kernel(query.view(by_head), key.view(by_head), *angles)
    return new_query.view_as(query), new_key.view_as(key)


def serves_rope(shape: RopeShape, cos_sin_cache: Tensor) -> bool:
    """Report whether `rotate_by_shape` has a kernel for this."""
    return cos_sin_cache.dtype == shape.dtype and find_kernel(MROPE, shape) is not None


def rotate_by_shape(
    shape: RopeShape, positions: Tensor, query: Tensor, key: Tensor, cos_sin_cache: Tensor
) -> tuple[Tensor, Tensor]:
    """Rotate `query` and `key`, which it may overwrite, in any way that is not plain."""
    kernel = find_kernel(MROPE, shape)
    assert kernel is not None

    def prepare() -> Rotate:
        # Text has one position, which is all three of M-RoPE's.
        return kernel(positions.expand(3, -1) if shape.sections else positions, cos_sin_cache)

    rotate = _once_for(shape, positions, cos_sin_cache, prepare)
    new_query, new_key = rotate(query.flatten(1), key.flatten(1))
    return new_query.view(query.shape), new_key.view(key.shape)


def _once_for(kind: Hashable, positions: Tensor, table: Tensor, build: Callable[[], K]) -> K:
    """Return what `build` makes of these two tensors, which all layers of a forward pass share."""
    # Kept with the tensors, so that no others get their ids.
    key = kind, id(positions), id(table)
    return once_per_forward_pass(key, lambda: (build(), positions, table))[0]


def transformers_rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """Rotate `query` and `key` [1, H, T, D], which it may overwrite, by cos and sin [1, T, D]."""
    kernel = find_kernel(ROTARY, _shape_by_head(query, key))
    assert kernel is not None
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    new_query, new_key = kernel(query.transpose(1, 2), key.transpose(1, 2), cos, sin)
    return new_query.transpose(1, 2), new_key.transpose(1, 2)


def takes_transformers_rotary(query: Tensor, key: Tensor, cos: Tensor) -> bool:
    # vLLM traces transformers' code with proxies. Transformers on its own finds no kernel.
    if not isinstance(query, Tensor) or not find_kernel(ROTARY, _shape_by_head(query, key)):
        return False
    return len(query) == 1 and cos.shape == (1, *query.shape[2:]) and cos.dtype == query.dtype


def count_heads(query: Tensor, key: Tensor, head_size: int) -> AttentionShape:
    """Return the shape of a query and a key that have a row for each token."""
    num_heads, num_kv_heads = (math.prod(map(int, x.shape[1:])) // head_size for x in (query, key))
    return AttentionShape(query.dtype, num_heads, num_kv_heads, head_size)


def _shape_by_head(query: Tensor, key: Tensor) -> AttentionShape:
    # A size is a tensor while the host traces.
    return AttentionShape(query.dtype, int(query.shape[1]), int(key.shape[1]), int(query.shape[-1]))
