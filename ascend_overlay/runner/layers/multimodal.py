"""Helps a multimodal model to compute its input embeddings on a card."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves


def merge_embeddings(inputs_embeds: Tensor, multimodal: object, is_multimodal: Tensor) -> Tensor:
    """Overwrite the rows that `is_multimodal` selects with the nested tensors of `multimodal`."""
    rows = torch.cat([item.flatten(0, -2) for item in tree_leaves(multimodal)])
    # The model wrapper calls this under `PinnedUploads`, so the copy does not wait.
    positions = is_multimodal.nonzero().flatten().to(inputs_embeds.device, non_blocking=True)
    return inputs_embeds.index_copy_(0, positions, rows.to(inputs_embeds.dtype))


class PinnedUploads(TorchFunctionMode):
    """Pins the source of each non-blocking copy from the host, which would otherwise wait.

    vLLM's models pin it only if the platform has every process pin, even those with no card.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.to and kwargs and kwargs.get("non_blocking") and args[0].is_cpu:
            source, *rest = args
            args = source.to(kwargs.get("dtype") or source.dtype).contiguous().pin_memory(), *rest
        return func(*args, **kwargs or {})
