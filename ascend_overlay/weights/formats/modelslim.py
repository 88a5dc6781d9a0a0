"""Reads the matrices of a ModelSlim checkpoint."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native.quantized import unpack
from ascend_overlay.devices.shapes import Scheme
from ascend_overlay.weights.formats.integers import Integers, cut_integers, even_groups
from ascend_overlay.weights.quant_weight import (
    Matrix,
    MatrixFormat,
    Shard,
    Source,
    float_matrix,
    read_input_scale,
)
from ascend_overlay.weights.tensor_files import FLOATS, TensorFiles

# Some schemes store these without needing them.
SUFFIXES = (
    *("deq_scale", "input_offset", "input_scale", "quant_bias", "scale_bias", "weight"),
    *("weight_offset", "weight_offset_second", "weight_scale", "weight_scale_second"),
)


@dataclass(frozen=True)
class ModelSlimFormat(MatrixFormat):
    scheme: Scheme
    group_size: int = 0  # as the description gives it, for whichever layers have groups

    @property
    def holds_bias(self) -> bool:
        return self.scheme is Scheme.STATIC

    def size(self, files: TensorFiles, layer: str) -> tuple[int, int]:
        rows, columns = files.matrix_shape(f"{layer}.weight")
        if self.scheme is Scheme.INT4:  # which may be packed or not
            rows = files.read(f"{layer}.weight_scale").numel()
        return rows, columns

    def read(self, files: TensorFiles, source: Source, columns: Shard) -> Matrix:
        layer = source.layer
        for offset in f"{layer}.weight_offset", f"{layer}.weight_offset_second":
            if offset in files and files.take(offset).any():
                advice = "Asymmetric weights are not supported; export them with `symmetric: true`."
                files.refuse(offset, "is not zero", advice)
        if self.scheme is Scheme.INT4:
            matrix = self._read_int4(files, source, columns)
        else:
            matrix = self._read_unpacked(files, source, columns)
        files.discard(f"{layer}.{suffix}" for suffix in SUFFIXES)
        return matrix

    def _read_unpacked(self, files: TensorFiles, source: Source, columns: Shard) -> Matrix:
        layer, rows = source.layer, source.rows
        dtypes = FLOATS if self.scheme is Scheme.FLOAT else (torch.int8,)
        whole = files.take(f"{layer}.weight", [rows, columns.total], dtypes=dtypes)
        weight = source.cut(columns.cut(whole, 1))
        if self.scheme is Scheme.FLOAT:
            return float_matrix(weight)
        if self.scheme is Scheme.STATIC:
            return self.scheme, _read_static(files, source, columns, whole, weight)
        name = f"{layer}.weight_scale"
        is_grouped = self.group_size and files.read(name).numel() != rows
        if self.scheme is Scheme.WEIGHT_ONLY and is_grouped:
            groups = even_groups(columns.total, self.group_size)
            scale = files.take_finite(name, [rows, int(groups[-1]) + 1])
            return cut_integers(Integers(whole, 8, scale, None, groups), source, columns)
        return self.scheme, QuantWeight(weight, source.cut(_row_scale(files, layer, rows)))

    def _read_int4(self, files: TensorFiles, source: Source, columns: Shard) -> Matrix:
        layer, rows = source.layer, source.rows
        name, second = f"{layer}.weight", f"{layer}.weight_scale_second"
        # Before version 1.0.0 of the format, each value has a byte of its own.
        shapes = [rows // 2, columns.total], [rows, columns.total]
        stored = files.take(name, *shapes, dtypes=(torch.int8,))
        is_packed, scale = len(stored) != rows, _row_scale(files, layer, rows)
        if not is_packed and (stored.min() < -8 or stored.max() > 7):
            files.refuse(name, "is not packed, and holds values beyond int4")
        has_groups = self.group_size or second in files or f"{layer}.weight_offset_second" in files
        splits_pairs = any(count % 2 for share in source.segments for count in share)
        if is_packed and not has_groups and not splits_pairs:  # as the kernels take it
            return self.scheme, QuantWeight(
                source.cut(columns.cut(stored, 1), 2), source.cut(scale)
            )
        scale, size = scale[:, None], columns.total
        if has_groups:  # the weight was rounded to int8 by row, and that to int4 by group
            size = self.group_size or max(size // max(files.matrix_shape(second)[1], 1), 1)
            scale = scale * files.take_finite(second, [rows, -(-columns.total // size)])
        values = unpack(stored) if is_packed else stored
        whole = Integers(values, 4, scale, None, even_groups(columns.total, size))
        return cut_integers(whole, source, columns, rounds_inputs=True)


def read_dequantization_scale(files: TensorFiles, layer: str, rows: int) -> Tensor:
    """Read the float32 scales. Unless the model was bfloat16, each is in an int64's low half."""
    stored = files.take(f"{layer}.deq_scale", [rows], dtypes=(torch.float32, torch.int64))
    return stored.int().view(torch.float32) if stored.dtype == torch.int64 else stored


def read_input_range(files: TensorFiles, layer: str) -> tuple[Tensor, Tensor]:
    """Read the scale and the offset of a layer's inputs."""
    offset = files.take(f"{layer}.input_offset", [1], []).float().reshape(1)
    if not offset.isfinite() or offset != offset.round():
        files.refuse(f"{layer}.input_offset", f"is {offset.item()}, and must be a whole number")
    return read_input_scale(files, layer), offset


def _row_scale(files: TensorFiles, layer: str, rows: int) -> Tensor:
    return files.take_finite(f"{layer}.weight_scale", [rows, 1], [rows]).flatten()


def _read_static(
    files: TensorFiles, source: Source, columns: Shard, whole: Tensor, weight: Tensor
) -> QuantWeight:
    layer, rows = source.layer, source.rows
    step, offset = read_input_range(files, layer)
    scale = read_dequantization_scale(files, layer, rows)
    if not scale.isfinite().all():
        files.refuse(f"{layer}.deq_scale", "holds values that are not finite")
    int_bias = source.cut(files.take(f"{layer}.quant_bias", [rows], dtypes=(torch.int32,)))
    if columns.size < columns.total:
        # The bias cancels the input's offset. Each rank cancels its own columns' part: were it
        # all on one, the ranks' 16-bit results would be large numbers that nearly cancel.
        ours = int(offset) * weight.sum(1, dtype=torch.int32)
        everyones = int(offset) * source.cut(whole.sum(1, dtype=torch.int32))
        int_bias = int_bias + everyones - ours if columns.start == 0 else -ours
    return QuantWeight(weight, source.cut(scale), step, offset, int_bias)
