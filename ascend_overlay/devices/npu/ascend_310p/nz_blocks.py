"""Moves whole blocks of an NZ cache, as bytes. Indexing would convert all of the cache.

A cache's last dimension is one tile wide, and its rows fill whole tiles. So its bytes lie as a
plain tensor's would, and a plain tensor that is pointed at one block holds that block's values.
"""

from collections.abc import Iterator, Sequence

import torch
import torch_npu
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.kernels import BlockKernel
from ascend_overlay.devices.op import Candidate, CandidateTable
from ascend_overlay.devices.ops.cache import BLOCKS
from ascend_overlay.devices.shapes import Page

CANDIDATES = CandidateTable()
_ALIASES = WeakTensorKeyDictionary()


@CANDIDATES.offer(BLOCKS)
def _blocks(device: Device, page: Page) -> list[Candidate[BlockKernel]]:
    return [Candidate("copy_memory_", BlockKernel(_read, _write, _zero))]


def plain_alias(blocks: Tensor) -> Tensor:
    """Return a plain tensor on all of a cache's bytes. Making it takes as many, for a moment."""
    if blocks not in _ALIASES:
        alias = _plain(blocks, len(blocks))
        torch_npu.npu_change_data_ptr(alias, blocks, 0)
        _ALIASES[blocks] = alias
    return _ALIASES[blocks]


def _read(blocks: Tensor, ids: Sequence[int]) -> Tensor:
    data = _plain(blocks, len(ids))
    for row, window in enumerate(_windows(blocks, ids)):
        torch_npu.copy_memory_(data[row], window, non_blocking=True)
    return data


def _write(blocks: Tensor, ids: Sequence[int], data: Tensor) -> None:
    # The copy checks neither sizes nor strides.
    if data.shape != (size := (len(ids), *blocks.shape[1:])) or data.dtype != blocks.dtype:
        raise ValueError(f"expected {blocks.dtype} {size}, not {data.dtype} {tuple(data.shape)}")
    data = data.contiguous().to(blocks.device)
    for row, window in enumerate(_windows(blocks, ids)):
        torch_npu.copy_memory_(window, data[row], non_blocking=True)


def _zero(blocks: Tensor, ids: Sequence[int]) -> None:
    zeros = _plain(blocks, 1).zero_()
    for window in _windows(blocks, ids):
        torch_npu.copy_memory_(window, zeros, non_blocking=True)


def _windows(blocks: Tensor, ids: Sequence[int]) -> Iterator[Tensor]:
    """Yield one tensor, pointed at each block in turn. A queued copy keeps its address."""
    # torch_npu's own check lets through offsets up to twice the cache's size.
    if outside := [block for block in ids if not 0 <= block < len(blocks)]:
        raise IndexError(f"block {outside[0]} is out of range for a cache of {len(blocks)}")
    window = _plain(blocks, 1)
    for block in ids:
        torch_npu.npu_change_data_ptr(window, blocks, int(block) * window.numel())
        yield window


def _plain(blocks: Tensor, count: int) -> Tensor:
    return torch.empty((count, *blocks.shape[1:]), dtype=blocks.dtype, device=blocks.device)
