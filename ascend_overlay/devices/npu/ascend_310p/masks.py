"""Builds, on the card, the float16 masks that the 310P's attention kernels read."""

import numpy as np
import torch
import torch_npu
from torch import Tensor
from torch.nn import functional

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.npu.base import NZ, TILE, to_nz
from ascend_overlay.math_utils import round_up

FIXED_SIDE = 2048  # the only size that the fixed-mask operators take


def padded(length: int) -> int:
    """Round a length up to whole tiles."""
    return round_up(length, TILE)


def per_token_mask(device: Device, positions: np.ndarray, window: int | None = None) -> Tensor:
    """Return a row for each position, hiding all it does not see: NZ [1, columns/16, rows, 16]."""
    last_seen = np.pad(positions, (0, padded(len(positions)) - len(positions)))
    columns = _arange(device, padded(int(positions.max()) + 1)).view(1, -1, 1, TILE)
    last = device.upload(last_seen, torch.int32).view(-1, 1)
    hidden = columns > last
    if window:
        hidden |= columns <= last - window
    return to_nz(_fill(hidden, -torch.inf))


def decode_mask(device: Device, context_lens: Tensor, num_columns: int, window: int) -> Tensor:
    """Return `per_token_mask` for each context's last token, in a way that a graph can hold.

    No graph takes a cast to NZ. But a mask is one tile wide, so its bytes lie as a plain tensor's.
    """
    extra = padded(len(context_lens)) - len(context_lens)
    ends = functional.pad(context_lens, (0, extra), value=1).view(-1, 1)
    columns = _arange(device, num_columns).view(1, -1, 1, TILE)
    hidden = (columns >= ends) | (columns < ends - window)
    plain = torch.empty(hidden.shape, dtype=torch.float16, device=hidden.device)
    mask = torch_npu.empty_with_format(
        size=plain.shape, dtype=plain.dtype, device=plain.device, acl_format=NZ
    )
    torch_npu.npu_change_data_ptr(plain, mask, 0)
    plain.zero_().masked_fill_(hidden, -torch.inf)
    return mask


def flash_mask(device: Device) -> Tensor:
    """Return the causal mask of both flash attention kernels."""
    return device.constant("flash mask", lambda: per_token_mask(device, np.arange(FIXED_SIDE)))


def splitfuse_v2_mask(device: Device) -> Tensor:
    """Return the causal mask of splitfuse v2: a plain matrix, with -10000 in place of -inf."""

    def build() -> Tensor:
        positions = _arange(device, FIXED_SIDE)
        return _fill(positions > positions.view(-1, 1), -10000.0)

    return device.constant("splitfuse v2 mask", build)


def _arange(device: Device, length: int) -> Tensor:
    return torch.arange(length, dtype=torch.int32, device=device.torch_device)


def _fill(hidden: Tensor, value: float) -> Tensor:
    return torch.zeros_like(hidden, dtype=torch.float16).masked_fill_(hidden, value)
