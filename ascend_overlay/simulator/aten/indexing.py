"""Says which values of `self` the operators that take indices touch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ascend_overlay.simulator.regions import Indices


def _rows(tensor: torch.Tensor, dim: int, index: torch.Tensor, *rest: Any) -> Indices:
    return [None] * (dim % tensor.dim()) + [index]


def _copied_rows(tensor: torch.Tensor, dim: int, index: torch.Tensor, *rest: Any) -> Indices:
    """Select all of a strided tensor, which CANN makes contiguous and then copies back."""
    return _rows(tensor, dim, index) if tensor.is_contiguous() else ()


def _elements(tensor: torch.Tensor, dim: int, index: torch.Tensor, *rest: Any) -> Indices:
    ranges = (torch.arange(size, device=index.device) for size in index.shape)
    indices = list(torch.meshgrid(*ranges, indexing="ij")) if index.dim() else [index]
    indices[dim] = index
    return indices


def _advanced(tensor: torch.Tensor, indices: Sequence[torch.Tensor | None], *rest: Any) -> Indices:
    expanded: list[torch.Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            expanded += index.nonzero(as_tuple=True) if index.dim() else ()
        else:
            expanded.append(index)
    return expanded


# By operator, a function of its arguments on the host. The other forms of an operator that works
# in place copy all of `self` first.
SELECTIONS: dict[str, Callable[..., Indices]] = {
    "aten::index": _advanced,
    "aten::_index_put_impl_": _advanced,
    "aten::index_select": _rows,
    "aten::index_add_": _rows,
    "aten::index_copy_": _copied_rows,
    "aten::index_fill_": _rows,
    "aten::gather": _elements,
    "aten::scatter_": _elements,
    "aten::scatter_add_": _elements,
    "aten::scatter_reduce_": _elements,
}
