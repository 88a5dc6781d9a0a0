"""Helps a multimodal model to compute its input embeddings on a card."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def merge_embeddings(inputs_embeds: Tensor, multimodal: object, is_multimodal: Tensor) -> Tensor:
    """Overwrite the rows that `is_multimodal` selects with the nested tensors of `multimodal`."""
    rows = torch.cat([item.flatten(0, -2) for item in tree_leaves(multimodal)])
    # The model wrapper calls this under `CallsForCard`, so the copy does not wait.
    positions = is_multimodal.nonzero().flatten().to(inputs_embeds.device, non_blocking=True)
    return inputs_embeds.index_copy_(0, positions, rows.to(inputs_embeds.dtype))


class CallsForCard(TorchFunctionMode):
    """Changes two kinds of calls that vLLM's encoders make, so that they suit a card.

    It pins the source of each non-blocking copy from the host, which would otherwise wait. vLLM's
    models pin it only if the platform has every process pin, even those with no card.
    And it runs `x[mask] = number` as `masked_fill_`, as the 310P cannot write through a mask.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to and kwargs and kwargs.get("non_blocking") and args[0].is_cpu:
            source, *rest = args
            args = source.to(kwargs.get("dtype") or source.dtype).contiguous().pin_memory(), *rest
        if func is Tensor.__setitem__ and _fills_by_mask(*args):
            func = Tensor.masked_fill_
        return func(*args, **kwargs or {})


def _fills_by_mask(target: Tensor, index: object, value: object) -> bool:
    return (
        isinstance(index, Tensor)
        and (index.dtype, index.shape, index.device) == (torch.bool, target.shape, target.device)
        and isinstance(value, int | float)
    )
