"""Moves whole blocks of a tensor in the plain format."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import BlockKernel


def _read(blocks: Tensor, ids: Sequence[int]) -> Tensor:
    return blocks.index_select(0, _index(blocks, ids))


def _write(blocks: Tensor, ids: Sequence[int], data: Tensor) -> None:
    blocks.index_copy_(0, _index(blocks, ids), data.to(blocks.device))


def _zero(blocks: Tensor, ids: Sequence[int]) -> None:
    # Not index_fill_, which vllm-ascend avoids on the 310P.
    _write(blocks, ids, blocks.new_zeros(blocks.shape[1:]).expand(len(ids), *blocks.shape[1:]))


def _index(blocks: Tensor, ids: Sequence[int]) -> Tensor:
    index = torch.tensor(ids, dtype=torch.int64, device="cpu", pin_memory=not blocks.is_cpu)
    return index.to(blocks.device, non_blocking=True)


NATIVE_BLOCKS = BlockKernel(_read, _write, _zero)
