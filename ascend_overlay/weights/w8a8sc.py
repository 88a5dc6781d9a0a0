"""Loads W8A8SC, the 310P's compressed form. Its weights cannot be cut, so each rank has files."""

import re
from pathlib import Path

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.selection import current_device
from ascend_overlay.errors import OverlayError, nearest
from ascend_overlay.math_utils import cdiv
from ascend_overlay.weights.formats.modelslim import (
    SUFFIXES,
    read_dequantization_scale,
    read_input_range,
)
from ascend_overlay.weights.names import TIED_HEAD, normalize
from ascend_overlay.weights.quant_weight import ReadsOwnTensors
from ascend_overlay.weights.tensor_files import AGAIN, FLOATS, TensorFiles

_TILE_ROWS, _TILE_COLUMNS, _INDEX_BYTES = 128, 256, 8


def files_by_rank(folder: Path, ranks: int) -> list[list[Path]]:
    found: dict[int, list[Path]] = {}
    for path in sorted(folder.glob("model-rank-*.safetensors")):
        if match := re.fullmatch(r"model-rank-(\d+)-part-\d+\.safetensors", path.name):
            found.setdefault(int(match[1]), []).append(path)
    if not found or sorted(found) != list(range(len(found))):
        raise OverlayError(
            f"{folder} is W8A8SC, and needs a model-rank-N-part-0.safetensors for each rank. It "
            f"has ranks {sorted(found)}. {AGAIN}"
        )
    if len(found) != ranks:
        raise OverlayError(
            f"{folder} was compressed for --tensor-parallel-size {len(found)}, and cannot be "
            f"divided in {ranks}. Give that size, or take the export for this one."
        )
    return [found[rank] for rank in range(ranks)]


class CompressedLinear(LinearMethodBase, ReadsOwnTensors):
    """Runs a compressed linear layer. The compressor has laid its weight out for the kernel."""

    def __init__(self, name: str) -> None:
        self._name = normalize(name)

    def create_weights(
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        *args: object,
        **kwargs: object,
    ) -> None:
        self._columns, self._rows = input_size_per_partition, sum(output_partition_sizes)
        self._sums_ranks = input_size_per_partition < input_size
        self._tiles = cdiv(self._rows, _TILE_ROWS) * cdiv(self._columns, _TILE_COLUMNS)

    def uncompressed_size(self) -> tuple[str, int]:
        """Return the weight's name, and its bytes if no tile got smaller."""
        return f"{self._name}.weight", self._tiles * _TILE_ROWS * _TILE_COLUMNS

    def load(self, layer: LinearBase, files: TensorFiles) -> None:
        name, rows, int8 = self._name, self._rows, (torch.int8,)
        stream = files.take(f"{name}.weight", dtypes=int8)
        if stream.dim() != 1:
            files.refuse(f"{name}.weight", f"has shape {list(stream.shape)}, so is not compressed")
        index = files.take(f"{name}.index", [_INDEX_BYTES * self._tiles], dtypes=int8)
        files.take(f"{name}.info", [5], dtypes=(torch.int64,))
        int_bias = files.take(f"{name}.quant_bias", [rows], dtypes=(torch.int32,))
        if self._sums_ranks and layer.tp_rank:
            int_bias = torch.zeros_like(int_bias)
        scale = read_dequantization_scale(files, name, rows)
        matrix = QuantWeight(stream, scale, *read_input_range(files, name), int_bias)
        self._apply = current_device().compressed_linear(matrix, index)
        files.discard(f"{name}.{suffix}" for suffix in (*SUFFIXES, "bias"))
        layer.bias = None  # it is inside quant_bias

    def apply(self, layer: LinearBase, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._apply(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def load_divided_floats(model: nn.Module, files: TensorFiles) -> None:
    """Load the model's parameters, which these files hold as one rank had them."""
    names = []
    for name, parameter in model.named_parameters():
        names.append(normalize(name))
        parameter.data.copy_(
            files.take(names[-1], parameter.shape, dtypes=FLOATS).to(parameter.dtype)
        )
    for name in files.left:
        # What vLLM and vllm-ascend had worked out for themselves was saved as well.
        if name != TIED_HEAD and not name.rpartition(".")[2].startswith(("_", "aclnn_")):
            files.refuse(name, "is no tensor of this model", nearest(name, names).strip() or AGAIN)
