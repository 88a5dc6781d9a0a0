"""Applies a chip's floating-point rules to values that the host has computed.

The source is Huawei's page on INF_NAN_MODE_ENABLE: the 310P has only the saturating mode.
"""

import torch

from ascend_overlay.simulator.card import CARD


def saturate(values: torch.Tensor) -> torch.Tensor:
    """On a chip that saturates, turn inf into the largest finite value and NaN into 0, in place."""
    if CARD.chip.saturates and values.is_floating_point():
        values.nan_to_num_()
    return values


def round_to(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a kernel's float32 result in its output dtype."""
    return saturate(values.to(dtype).contiguous())
