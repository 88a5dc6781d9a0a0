"""Writes multimodal embeddings among a step's token embeddings."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ascend_overlay.devices.selection import current_device


def merge_embeddings(inputs_embeds: Tensor, multimodal: object, is_multimodal: Tensor) -> Tensor:
    """Overwrite the rows that `is_multimodal` selects with the nested tensors of `multimodal`."""
    rows = torch.cat([item.flatten(0, -2) for item in tree_leaves(multimodal)])
    positions = current_device().to_device(is_multimodal.nonzero().flatten())
    return inputs_embeds.index_copy_(0, positions, rows.to(inputs_embeds.dtype))
