"""The device's kernels, in the forms that vLLM's and transformers' layers call.

vLLM compares each operator's parameter names and annotations with its own, so they must stay.
"""

import torch
from torch import Tensor

from ascend_overlay.devices.selection import current_device


def rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> Tensor:
    assert weight is not None
    return current_device().kernels.rms_norm(x, weight, epsilon)


def takes_rms_norm(
    x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
) -> bool:
    return weight is not None and weight.dtype == x.dtype and variance_size is None


def add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    assert weight is not None
    return current_device().kernels.add_rms_norm(x, x_residual, weight, epsilon)


def takes_add_rms_norm(
    x: Tensor,
    x_residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
) -> bool:
    return takes_rms_norm(x, weight, epsilon, variance_size)


def rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> tuple[Tensor, Tensor]:
    """May overwrite `query` and `key`."""
    cos, sin = _angles(positions, cos_sin_cache)
    by_head = (cos.shape[0], -1, head_size)  # not `len`, which a trace would freeze
    new_query, new_key = current_device().kernels.rotary(
        query.view(by_head), key.view(by_head), cos, sin
    )
    return new_query.view(query.shape), new_key.view(key.shape)


def _angles(positions: Tensor, table: Tensor) -> list[Tensor]:
    """Looked up by the first layer of a step, and kept for the others."""
    from vllm.forward_context import get_forward_context, is_forward_context_available

    kept = get_forward_context().additional_kwargs if is_forward_context_available() else {}
    known = kept.get(key := f"angles in {id(table)}")
    if known is None or known[0] is not positions:
        halves = table.index_select(0, positions.flatten()).chunk(2, dim=-1)
        # With the table, so that its id stays its own.
        known = kept[key] = positions, table, [torch.cat((x, x), dim=-1) for x in halves]
    return known[2]


def takes_rotary(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    head_size: int,
    cos_sin_cache: Tensor,
    is_neox: bool,
) -> bool:
    whole_head = cos_sin_cache.shape[-1] == head_size
    return is_neox and whole_head and key is not None and cos_sin_cache.dtype == query.dtype


def transformers_rotary(
    query: Tensor, key: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    """On [1, H, T, D], with cos and sin [1, T, D]. May overwrite `query` and `key`."""
    new_query, new_key = current_device().kernels.rotary(
        query[0].transpose(0, 1), key[0].transpose(0, 1), cos[0], sin[0]
    )
    return new_query.transpose(0, 1)[None], new_key.transpose(0, 1)[None]


def takes_transformers_rotary(query: Tensor, cos: Tensor) -> bool:
    from vllm.forward_context import is_forward_context_available

    # Transformers may also be in use on its own in this process, and vLLM traces it with proxies.
    if not is_forward_context_available() or not isinstance(query, Tensor):
        return False
    return len(query) == 1 and cos.shape == (1, *query.shape[2:]) and cos.dtype == query.dtype
