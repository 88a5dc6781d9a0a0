"""Widens FP8 and gpt-oss's MXFP4, which none of the chips can multiply by."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor

from ascend_overlay.math_utils import cdiv
from ascend_overlay.weights.formats.settings import Settings, parse
from ascend_overlay.weights.quant_weight import WidenedFormat
from ascend_overlay.weights.tensor_files import FLOATS, TensorFiles

Block = tuple[Annotated[int, msgspec.Meta(gt=0)], Annotated[int, msgspec.Meta(gt=0)]]
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # and, with the highest bit set, their negatives
_MX_BLOCK_BYTES = 16  # 32 values, which share an exponent


@dataclass(frozen=True)
class FP8Format(WidenedFormat):
    """Reads E4M3 with a scale for each block, or else for each row or for the whole matrix."""

    suffix: str  # of the scale. Despite its name, `weight_scale_inv` is a factor too.
    block: Block | None
    name = "FP8"

    def count(self, files: TensorFiles, name: str) -> int:
        return math.prod(files.header(name).shape)

    def read(self, files: TensorFiles, name: str) -> Tensor:
        weight = files.take(name, dtypes=(torch.float8_e4m3fn,))
        if weight.dim() < 2:
            files.refuse(name, f"has shape {list(weight.shape)}, which does not fit the model")
        *experts, rows, columns = weight.shape
        height, width = self.block or (1, columns)
        shapes = [[*experts, cdiv(rows, height), cdiv(columns, width)]]
        if not self.block:
            shapes += [[1], []]
        dtypes = (*FLOATS, torch.float8_e8m0fnu)
        scale = files.take_finite(name + self.suffix, *shapes, dtypes=dtypes).expand(shapes[0])
        files.discard([name.removesuffix("weight") + "input_scale"])  # inputs stay in floats
        out = torch.empty(weight.shape, device="cpu")
        # By strips, so that no float32 copy of the whole exists.
        strip = height * cdiv(128, height)
        for start in range(0, rows, strip):
            values = weight[..., start : start + strip, :].float()
            factors = scale[..., start // height : (start + strip) // height, :]
            factors = factors.repeat_interleave(height, -2).repeat_interleave(width, -1)
            out[..., start : start + strip, :] = values * factors[..., : rows - start, :columns]
        return _finite(files, name, out)


class MXFP4Format(WidenedFormat):
    """Reads `NAME_blocks` and `NAME_scales` into the [experts, inputs, outputs] of `NAME`."""

    name = "MXFP4"

    def count(self, files: TensorFiles, name: str) -> int:
        return 2 * math.prod(files.header(name).shape)

    def read(self, files: TensorFiles, name: str) -> Tensor:
        blocks = files.take(name, dtypes=(torch.uint8,))
        if blocks.dim() != 4 or blocks.shape[-1] != _MX_BLOCK_BYTES:
            files.refuse(name, f"has shape {list(blocks.shape)}, so is not in blocks of 32 values")
        exponents = files.take(scales := f"{name}_scales", dtypes=(torch.uint8,))
        if exponents.shape != blocks.shape[:-1]:
            other = f"{files.as_written(scales)} has {list(exponents.shape)}"
            files.refuse(name, f"has shape {list(blocks.shape)}, although {other}")
        levels = torch.tensor([*_E2M1, *(-x for x in _E2M1)], dtype=torch.float32, device="cpu")
        byte = torch.arange(256, device="cpu")
        pairs = torch.stack((levels[byte % 16], levels[byte // 16]), 1)
        out = torch.empty((*exponents.shape, 2 * _MX_BLOCK_BYTES), device="cpu")
        for expert, packed in enumerate(blocks):
            factors = torch.exp2(exponents[expert].float() - 127)
            out[expert] = pairs[packed.int()].flatten(-2) * factors[..., None]
        return _finite(files, name, out).flatten(-2).mT


def _finite(files: TensorFiles, name: str, values: Tensor) -> Tensor:
    if not all(extreme.isfinite() for extreme in values.aminmax()):
        files.refuse(
            name, f"holds values that, with their scales, are not finite in {values.dtype}"
        )
    return values


class _FP8(msgspec.Struct):
    weight_block_size: Block | None = None
    fmt: Literal["e4m3", "float8_e4m3fn"] = "e4m3"


class FP8Settings(Settings):
    def __init__(self, entries: Mapping[str, object]) -> None:
        block = parse(entries, _FP8, "FP8 is supported as E4M3").weight_block_size
        self._format = FP8Format("_scale_inv" if block else "_scale", block)

    def widen(self, files: TensorFiles) -> dict[str, WidenedFormat]:
        names = (name for name in files.left if files.header(name).dtype == "F8_E4M3")
        return dict.fromkeys(names, self._format)


class MXFP4Settings(Settings):
    def __init__(self, entries: Mapping[str, object]) -> None:
        """Take no setting, as the format has none."""

    def widen(self, files: TensorFiles) -> dict[str, WidenedFormat]:
        for name in files.left:
            if name.endswith("_proj_scales") and name.removesuffix("_scales") not in files:
                files.refuse_missing([name.removesuffix("scales") + "blocks"])
        names = (name for name in files.left if files.as_written(name).endswith("_blocks"))
        return dict.fromkeys(names, MXFP4Format())
