"""Reads the compressed-tensors format, which LLM Compressor writes.

The package's own config classes are not used: they reject settings that published checkpoints
have, such as `actorder: group`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import msgspec
import torch
from torch import Tensor

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.shapes import Scheme
from ascend_overlay.math_utils import cdiv
from ascend_overlay.weights.formats.integers import (
    Integers,
    cut_integers,
    even_groups,
    read_groups,
    unpack_words,
)
from ascend_overlay.weights.formats.settings import Settings, parse, unsupported
from ascend_overlay.weights.formats.small_floats import Block, FP8Format
from ascend_overlay.weights.names import normalize
from ascend_overlay.weights.quant_weight import (
    Matrix,
    MatrixFormat,
    Shard,
    Source,
    WidenedFormat,
    read_input_scale,
)
from ascend_overlay.weights.tensor_files import TensorFiles

_SUPPORTED = (
    "compressed-tensors is supported as W4A16 and W8A16; as W8A8 by channel and W4A8, if "
    "symmetric; and as FP8"
)
_Storage = Literal["int-quantized", "pack-quantized", "float-quantized", "naive-quantized"]


class _Weights(msgspec.Struct):
    num_bits: Literal[4, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: int | None = None
    block_structure: Block | None = None
    actorder: str | bool | None = None


class _Inputs(msgspec.Struct):
    num_bits: Literal[8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: bool = True
    strategy: str | None = None
    dynamic: bool = False


class _Group(msgspec.Struct):
    targets: list[str]
    weights: _Weights
    input_activations: _Inputs | None = None
    output_activations: None = None
    format: _Storage | None = None


class _Sparsity(msgspec.Struct):
    format: Literal["dense"] = "dense"


class _Transforms(msgspec.Struct):
    config_groups: dict[str, object] = {}


class _Config(msgspec.Struct):
    config_groups: dict[str, _Group]
    format: _Storage | Literal["mixed-precision"] = "mixed-precision"
    sparsity_config: _Sparsity | None = None
    transform_config: _Transforms | None = None


@dataclass(frozen=True)
class CompressedFormat(MatrixFormat):
    """Reads the integer weights of one of the config's groups."""

    weights: _Weights
    inputs: _Inputs | None

    def size(self, files: TensorFiles, layer: str) -> tuple[int, int]:
        if not _is_packed(files, layer):
            return files.matrix_shape(f"{layer}.weight")
        rows, columns = files.take(f"{layer}.weight_shape", [2]).long().tolist()
        return rows, columns

    def read(self, files: TensorFiles, source: Source, columns: Shard) -> Matrix:
        layer = source.layer
        whole = self._read_whole(files, layer, source.rows, columns.total)
        scheme, matrix = cut_integers(whole, source, columns, rounds_inputs=self.inputs is not None)
        if self.inputs is None or self.inputs.dynamic:
            return scheme, matrix
        step = read_input_scale(files, layer)
        offset, name = torch.zeros_like(step), f"{layer}.input_zero_point"
        if not self.inputs.symmetric or name in files:
            offset += files.take(name, [1], [], dtypes=(torch.int8,))
        int_bias = -int(offset) * matrix.weight.sum(1, dtype=torch.int32)
        return Scheme.STATIC, QuantWeight(
            matrix.weight, matrix.scale * step, step, offset, int_bias
        )

    def _read_whole(self, files: TensorFiles, layer: str, rows: int, columns: int) -> Integers:
        weights, order = self.weights, f"{layer}.weight_g_idx"
        groups = even_groups(columns, weights.group_size or 0)
        if weights.actorder in ("group", "dynamic", True) or order in files:
            groups = read_groups(files, order, groups)
        size = [rows, int(groups.max()) + 1]
        shapes = [[1], []] if weights.strategy == "tensor" else [size]
        scale = files.take_finite(f"{layer}.weight_scale", *shapes).expand(size)
        values, offset = self._read_values(files, layer, rows, columns), None
        zeros = f"{layer}.weight_zero_point"
        if weights.symmetric:
            if zeros in files and files.take(zeros).any():
                files.refuse(zeros, "is not zero, although config.json says `symmetric`")
        elif files.read(zeros).dtype == torch.int32:  # packed along the outputs
            words = files.take(zeros, [cdiv(rows * weights.num_bits, 32), size[1]])
            offset = -unpack_words(words.T, weights.num_bits).T[:rows].float()
        else:
            offset = -files.take(zeros, *shapes, dtypes=(torch.int8,)).float().expand(size)
        return Integers(values, weights.num_bits, scale, offset, groups)

    def _read_values(self, files: TensorFiles, layer: str, rows: int, columns: int) -> Tensor:
        name, bits = f"{layer}.weight", self.weights.num_bits
        if not _is_packed(files, layer):
            values = files.take(name, [rows, columns], dtypes=(torch.int8,))
            if bits == 4 and (values.min() < -8 or values.max() > 7):
                files.refuse(name, "holds values beyond int4")
            return values
        words = files.take(name, [rows, cdiv(columns * bits, 32)], dtypes=(torch.int32,))
        if (stored := self.size(files, layer)) != (rows, columns):
            files.refuse(
                f"{name}_shape", f"is {list(stored)}, and the model needs {[rows, columns]}"
            )
        return unpack_words(words, bits)[:, :columns]


def _is_packed(files: TensorFiles, layer: str) -> bool:
    return files.as_written(f"{layer}.weight").endswith("_packed")


class CompressedSettings(Settings):
    """Labels each quantized weight with the name of its group in `config_groups`."""

    def __init__(self, entries: Mapping[str, object]) -> None:
        config = parse(entries, _Config, _SUPPORTED)
        if config.transform_config and config.transform_config.config_groups:
            raise unsupported("its transform_config rotates the inputs", _SUPPORTED)
        self._groups = config.config_groups
        for name, group in self._groups.items():
            if fault := _find_fault(group):
                raise unsupported(f"{name} has {fault}", _SUPPORTED)
        targets = {x: name for name, group in self._groups.items() for x in group.targets}
        self._by_name = {normalize(target): name for target, name in targets.items()}
        # Where several match, the package takes the first in the alphabet, and not in the file.
        self._by_pattern = sorted((x[3:], name) for x, name in targets.items() if x[:3] == "re:")
        self.formats = {
            name: CompressedFormat(group.weights, group.input_activations)
            for name, group in self._groups.items()
            if group.weights.type == "int"
        }

    def label(self, files: TensorFiles) -> dict[str, str]:
        return {name: x for name, x in self._assign(files).items() if x in self.formats}

    def widen(self, files: TensorFiles) -> dict[str, WidenedFormat]:
        return {
            name: FP8Format("_scale", self._groups[group].weights.block_structure)
            for name, group in self._assign(files).items()
            if group not in self.formats
        }

    def _assign(self, files: TensorFiles) -> dict[str, str]:
        """Return the group of each weight that the files hold quantized."""
        quantized = [
            name.removesuffix(".weight")
            for name in files.left
            if name.endswith(".weight") and files.header(name).dtype in ("I8", "I32", "F8_E4M3")
        ]
        for layer in files.layers_with("weight_scale"):
            if f"{layer}.weight" not in files:
                leaf = "weight_packed" if f"{layer}.weight_shape" in files else "weight"
                files.refuse_missing([f"{layer}.{leaf}"])
        return {f"{layer}.weight": self.group_of(files, layer) for layer in quantized}

    def group_of(self, files: TensorFiles, layer: str) -> str:
        """Return the group that targets a layer: by name, else by pattern, else by class."""
        if layer in self._by_name:
            return self._by_name[layer]
        spellings = layer, files.as_written(f"{layer}.weight").rpartition(".")[0]
        for pattern, name in self._by_pattern:
            if any(re.match(pattern, each) for each in spellings):
                return name
        if (kind := "Embedding" if "embed_tokens" in layer else "Linear") not in self._by_name:
            files.refuse(f"{layer}.weight", "is quantized, and no group in config.json targets it")
        return self._by_name[kind]


def _find_fault(group: _Group) -> str | None:
    """Return what keeps a group from being served."""
    for target in group.targets:
        try:
            re.compile(target.removeprefix("re:") if target.startswith("re:") else "")
        except re.error as error:
            return f"the target {target}, which is no regular expression ({error})"
    weights, inputs = group.weights, group.input_activations
    has_groups = (weights.group_size or 0) > 0
    if weights.type == "float":  # whose inputs stay in floats, whatever the group says
        return None if weights.num_bits == 8 and not has_groups else "4-bit floats, or FP8 by group"
    if weights.strategy == "block" or (weights.strategy == "group" and not has_groups):
        return f"integer weights with the strategy {weights.strategy}, and no group_size"
    if inputs is None:
        return None
    if inputs.type != "int" or not weights.symmetric or (has_groups and weights.num_bits == 8):
        return "quantized inputs that are floats, or meet asymmetric weights or int8 by group"
    if inputs.dynamic:
        is_by_token = inputs.strategy == "token" and inputs.symmetric
        return None if is_by_token else "dynamic inputs that are asymmetric, or not by token"
    is_plain = inputs.strategy in (None, "tensor") and weights.num_bits == 8
    return None if is_plain else "static inputs that are not by tensor, or meet int4 weights"
