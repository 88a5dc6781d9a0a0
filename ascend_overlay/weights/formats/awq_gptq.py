"""Reads AWQ and GPTQ, which both store `qweight`, `qzeros` and `scales` with the inputs first."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor

from ascend_overlay.math_utils import cdiv
from ascend_overlay.weights.formats.integers import (
    Integers,
    cut_integers,
    even_groups,
    read_groups,
    unpack_words,
)
from ascend_overlay.weights.formats.settings import Settings, parse
from ascend_overlay.weights.quant_weight import Matrix, MatrixFormat, Shard, Source
from ascend_overlay.weights.tensor_files import TensorFiles

GroupSize = Annotated[int, msgspec.Meta(ge=-1)]
_INT32 = (torch.int32,)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word holds each of its eight outputs


@dataclass(frozen=True)
class AWQFormat(MatrixFormat):
    """Reads AutoAWQ's GEMM layout, where a word holds eight outputs."""

    group_size: int

    def size(self, files: TensorFiles, layer: str) -> tuple[int, int]:
        columns, words = files.matrix_shape(f"{layer}.weight")
        return 8 * words, columns

    def read(self, files: TensorFiles, source: Source, columns: Shard) -> Matrix:
        layer, rows = source.layer, source.rows
        groups = even_groups(columns.total, self.group_size)
        count = int(groups[-1]) + 1

        def by_output(name: str, length: int) -> Tensor:
            fields = unpack_words(files.take(name, [length, cdiv(rows, 8)], dtypes=_INT32), 4)
            return fields.view(length, -1, 8)[..., _AWQ_PLACES].flatten(1).T[:rows]

        values = by_output(f"{layer}.weight", columns.total)
        scale = files.take_finite(f"{layer}.scales", [count, rows]).T
        offset = -by_output(f"{layer}.qzeros", count).float()
        return cut_integers(Integers(values, 4, scale, offset, groups), source, columns)


@dataclass(frozen=True)
class GPTQFormat(MatrixFormat):
    """Reads GPTQ's layout, where a word of the weight holds several inputs."""

    bits: int
    group_size: int
    orders_inputs: bool
    lowers_zeros: bool  # the first version of the format stores each zero point less 1
    is_symmetric: bool

    def size(self, files: TensorFiles, layer: str) -> tuple[int, int]:
        words, rows = files.matrix_shape(f"{layer}.weight")
        return rows, words * 32 // self.bits

    def read(self, files: TensorFiles, source: Source, columns: Shard) -> Matrix:
        layer, rows, per_word = source.layer, source.rows, 32 // self.bits
        groups = even_groups(columns.total, self.group_size)
        count = int(groups[-1]) + 1
        words = files.take(f"{layer}.weight", [cdiv(columns.total, per_word), rows], dtypes=_INT32)
        scale = files.take_finite(f"{layer}.scales", [count, rows]).T
        zeros = files.take(f"{layer}.qzeros", [count, cdiv(rows, per_word)], dtypes=_INT32)
        if self.lowers_zeros:  # as whole words, since a zero point of 0 borrowed from the next
            zeros = zeros + (0x11111111 if self.bits == 4 else 0x01010101)
        if self.orders_inputs or f"{layer}.g_idx" in files:
            groups = read_groups(files, f"{layer}.g_idx", groups)
        values = unpack_words(words.T, self.bits)[:, : columns.total]
        offset = -unpack_words(zeros, self.bits).T[:rows].float()
        if self.is_symmetric and offset.any():
            advice = "Check its checkpoint_format: gptq and gptq_v2 store zero points 1 apart."
            fault = "is off the middle of the range, although config.json says `sym`"
            files.refuse(f"{layer}.qzeros", fault, advice)
        whole = Integers(values, self.bits, scale, None if self.is_symmetric else offset, groups)
        return cut_integers(whole, source, columns)


class _PackedSettings(Settings):
    """Gives one format to each layer that has any of the three tensors."""

    def __init__(self, label: str, form: MatrixFormat) -> None:
        self._label, self.formats = label, {label: form}

    def label(self, files: TensorFiles) -> dict[str, str]:
        layers = files.layers_with("qweight", "qzeros")
        for layer in layers:
            if f"{layer}.weight" not in files:
                files.refuse_missing([f"{layer}.qweight"])
        return {f"{layer}.weight": self._label for layer in layers}


class _AWQ(msgspec.Struct):
    bits: Literal[4]
    group_size: GroupSize
    version: Literal["gemm", "GEMM"] = "gemm"
    format: Literal["gemm", "GEMM"] = "gemm"
    zero_point: Literal[True] = True


class _GPTQ(msgspec.Struct):
    bits: Literal[4, 8]
    group_size: GroupSize
    desc_act: bool = False
    sym: bool = False
    checkpoint_format: Literal["gptq", "gptq_v2"] | None = None
    format: Literal["gptq", "gptq_v2"] | None = None  # its newer name
    is_marlin_format: Literal[False] = False
    # Layers with settings of their own. Those that are left out start with "-:".
    dynamic: dict[Annotated[str, msgspec.Meta(pattern="^-:")], object] | None = None


def awq_settings(entries: Mapping[str, object]) -> Settings:
    older = {"w_bit": "bits", "q_group_size": "group_size"}
    renamed = {older.get(name, name): value for name, value in entries.items()}
    config = parse(renamed, _AWQ, "AWQ is supported with 4 bits and zero points, as GEMM packs it")
    return _PackedSettings("AWQ", AWQFormat(config.group_size))


def gptq_settings(entries: Mapping[str, object]) -> Settings:
    supported = "GPTQ is supported with 4 or 8 bits in every layer, in the formats gptq and gptq_v2"
    config = parse(entries, _GPTQ, supported)
    is_first_version = (config.checkpoint_format or config.format) != "gptq_v2"
    form = GPTQFormat(config.bits, config.group_size, config.desc_act, is_first_version, config.sym)
    return _PackedSettings("GPTQ", form)
