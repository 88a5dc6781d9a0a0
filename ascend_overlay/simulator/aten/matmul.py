"""Implements matrix products, which take NZ weights without conversion and sum in float32."""

from typing import Any

import torch
from torch._ops import OpOverload

from ascend_overlay.simulator import formats, memory
from ascend_overlay.simulator.arithmetic import saturate
from ascend_overlay.simulator.aten.compute import Operator
from ascend_overlay.simulator.card import CARD
from ascend_overlay.simulator.counters import TALLY

# Each product, and the name of its right-hand matrix: the weight.
MATMULS = {
    "aten::mm": "mat2",
    "aten::addmm": "mat2",
    "aten::bmm": "mat2",
    "aten::baddbmm": "batch2",
}

# Widening a weight piece by piece keeps each piece in the host's cache until it is used.
_PIECE_ELEMENTS = 2**19


class Matmul(Operator):
    """Runs one of the operators in MATMULS, at the chip's precision."""

    def __init__(self, op: OpOverload) -> None:
        super().__init__(op)
        self.functional = op.overloadpacket.default

    def count_format(self, name: str, tensor: torch.Tensor) -> None:
        if not memory.allocation_of(tensor).nz:
            return
        if name == MATMULS[self.name] and _is_whole_weight(tensor):
            TALLY.nz_matmuls += 1
        else:
            formats.count_conversion(tensor)

    def flops(self, args: list[Any], result: Any) -> int:
        return 2 * result.numel() * args[-1].shape[-2]

    def compute(self, *args: Any, **kwargs: Any) -> Any:
        dtype, *others = {getattr(arg, "dtype", None) for arg in args}
        if dtype is torch.float32 and not others and not CARD.chip.has_float32_matmul:
            *bias, left, right = args
            args = (*bias, saturate(left.half()).float(), saturate(right.half()).float())
        if others or dtype not in (torch.float16, torch.bfloat16):
            return super().compute(*args, **kwargs)
        # Most hosts are very slow at 16-bit products.
        out = kwargs.pop("out", None)
        if self.name == "aten::mm":
            result = _mm(*args).to(dtype)
        else:
            result = self.functional(*(arg.float() for arg in args), **kwargs).to(dtype)
        return result if out is None else out.resize_(result.shape).copy_(result)


def _is_whole_weight(tensor: torch.Tensor) -> bool:
    return tensor.dim() >= 2 and (formats.keeps_tiles(tensor) or formats.keeps_tiles(tensor.mT))


def _mm(left: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    left = left.float()
    if weight.numel() <= _PIECE_ELEMENTS or weight.dim() != 2 or not CARD.has_values:
        return torch.mm(left, weight.float())
    pieces = weight.split(max(_PIECE_ELEMENTS // len(weight), 64), dim=1)
    return torch.cat([torch.mm(left, piece.float()).to(piece.dtype) for piece in pieces], dim=1)
