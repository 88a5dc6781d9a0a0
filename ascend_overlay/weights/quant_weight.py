"""Reads a worker's part of a quantized matrix, and keeps it for the device's kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native.quantized import Rows, dequantize_groups, in_floats, unpack
from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.ops.linear import LINEAR
from ascend_overlay.devices.ops.quantized import (
    LINEAR_OPS,
    W4A16_LINEAR,
    W8A16_BY_GROUP_LINEAR,
    QuantKernel,
)
from ascend_overlay.devices.shapes import GroupRowShape, RowShape, Scheme
from ascend_overlay.logger import logger
from ascend_overlay.weights.tensor_files import FLOATS, TensorFiles

Matrix = tuple[Scheme, QuantWeight]


class Shard(NamedTuple):
    """Names a worker's part of some rows or columns."""

    total: int
    start: int
    size: int

    @classmethod
    def of(cls, total: int, size: int, rank: int, ranks: int) -> "Shard":
        """Return a rank's part. With fewer parts than ranks, neighbours hold the same one."""
        return cls(total, rank * (total // size) // ranks * size, size)

    def cut(self, tensor: Tensor, dim: int = 0) -> Tensor:
        return tensor.narrow(dim, self.start, self.size)


class Source(NamedTuple):
    """Names a checkpoint's layer, whose rows are one or more segments that are each divided."""

    layer: str
    segments: Sequence[Shard]

    @property
    def rows(self) -> int:
        return sum(share.total for share in self.segments)

    def cut(self, tensor: Tensor, rows_in_one: int = 1) -> Tensor:
        shares = [Shard(*(count // rows_in_one for count in share)) for share in self.segments]
        pieces = tensor.split([share.total for share in shares])
        return torch.cat([share.cut(piece) for share, piece in zip(shares, pieces, strict=True)])


class MatrixFormat(ABC):
    """Reads one way of storing a layer's matrix, which can stay quantized."""

    @property
    def holds_bias(self) -> bool:
        """Whether the product that `read` describes already adds the layer's bias."""
        return False

    @abstractmethod
    def size(self, files: TensorFiles, layer: str) -> tuple[int, int]:
        """Return the outputs and inputs of a layer, as it is stored."""

    @abstractmethod
    def read(self, files: TensorFiles, source: Source, columns: Shard) -> Matrix:
        """Read a worker's part to the host, and mark all the layer's tensors as loaded."""


class WidenedFormat(ABC):
    """Reads one way of storing a tensor that is always served in the model's dtype."""

    name: str

    @abstractmethod
    def count(self, files: TensorFiles, name: str) -> int:
        """Return the number of a tensor's values, without reading it."""

    @abstractmethod
    def read(self, files: TensorFiles, name: str) -> Tensor:
        """Return a whole tensor on the host, and mark it and its scales as loaded."""


class PreparedWeight:
    """Holds one matrix on the device, and multiplies by it once it has its kernel."""

    apply: Callable[[Rows], Tensor]

    def __init__(self, scheme: Scheme, matrix: QuantWeight, device: torch.device) -> None:
        self.scheme = scheme
        self.matrix = matrix.to(device)  # until the kernel has laid it out
        self.input_shape = RowShape(torch.get_default_dtype(), matrix.weight.shape[-1])
        self.group_size = 0
        if scheme.has_groups:
            self.group_size = self.input_shape.width // matrix.scale.shape[1]

    def widen(self) -> None:
        """Hold an int4 matrix in int8 from now on. Its products stay the same."""
        packed = self.matrix.weight
        self.matrix = self.matrix._replace(weight=unpack(packed.cpu()).to(packed.device))
        self.scheme = Scheme.W8A16_BY_GROUP if self.scheme.has_groups else Scheme.DYNAMIC

    def bind_kernel(self, resolver: Resolver) -> None:
        """Resolve the scheme's operator, and lay the matrix out for it."""
        if self.scheme is Scheme.FLOAT:
            linear = resolver.resolve(LINEAR, self.input_shape)
            weight = linear.prepack(self.matrix.weight)
            self.apply = lambda x: linear.apply(in_floats(x), weight, None)
        else:
            kernel, order = self._resolve(resolver), self.matrix.input_order
            prepacked = kernel.prepack(self.matrix)
            self.apply = lambda x: kernel.apply(
                x if order is None else in_floats(x).index_select(1, order), prepacked
            )
        del self.matrix

    def _resolve(self, resolver: Resolver) -> QuantKernel:
        if not self.scheme.has_groups:
            return resolver.resolve(LINEAR_OPS[self.scheme], self.input_shape)
        op = W4A16_LINEAR if self.scheme.is_int4 else W8A16_BY_GROUP_LINEAR
        return resolver.resolve(op, GroupRowShape(*self.input_shape, self.group_size))


class ReadsOwnTensors(ABC):
    """Marks a quantization method whose layer has no parameters for vLLM to load."""

    @abstractmethod
    def load(self, layer: nn.Module, files: TensorFiles) -> None:
        """Take the layer's tensors from the checkpoint."""

    def matrices(self) -> list[PreparedWeight]:
        """Return the matrices that `load` has read, until they have their kernels."""
        return []


def read_weight(
    files: TensorFiles, form: MatrixFormat, sources: Sequence[Source], columns: Shard
) -> Matrix:
    """Read a worker's part of a matrix to the host. The sources' rows follow one another."""
    parts = [form.read(files, source, columns) for source in sources]
    for bias in (f"{source.layer}.bias" for source in sources):
        if bias in files and not files.read(bias).any():  # as AutoGPTQ gave to every layer
            files.discard([bias])
    (scheme, first), *others = parts
    for source, (other_scheme, part) in zip(sources[1:], others, strict=True):
        if other_scheme is not scheme or not _is_equal(part.input_order, first.input_order):
            floats = torch.cat([as_floats(*each) for each in parts])
            return widened_matrix(floats, "layers that vLLM fuses order their inputs differently")
        for name in "input_scale", "input_offset":
            if not _is_equal(getattr(part, name), getattr(first, name)):
                stored = f"{source.layer}.{name}"
                stored = stored if stored in files else f"{source.layer}.input_zero_point"
                advice = "vLLM fuses these layers, so calibrate them together."
                files.refuse(stored, f"differs from {sources[0].layer}'s", advice)
    by_row = [x for x in ("weight", "scale", "int_bias", "offset") if getattr(first, x) is not None]
    joined = {x: torch.cat([getattr(part, x) for _, part in parts]) for x in by_row if others}
    return scheme, first._replace(**joined)


def _is_equal(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)


def as_floats(scheme: Scheme, matrix: QuantWeight) -> Tensor:
    """Return the weight that a matrix stands for, with its columns in the inputs' order."""
    weight = unpack(matrix.weight) if scheme.is_int4 else matrix.weight
    if scheme is Scheme.FLOAT:
        return weight
    if matrix.offset is not None:
        floats = dequantize_groups(weight, matrix.scale, matrix.offset)
        return floats if matrix.input_order is None else floats[:, matrix.input_order.argsort()]
    step = matrix.scale if matrix.input_scale is None else matrix.scale / matrix.input_scale
    return weight * step[:, None]


def float_matrix(weight: Tensor) -> Matrix:
    no_scale = torch.ones(0, device="cpu")
    return Scheme.FLOAT, QuantWeight(weight.to(torch.get_default_dtype()), no_scale)


def widened_matrix(weight: Tensor, reason: str) -> Matrix:
    """Return a matrix that was meant to stay quantized, and warn that it does not."""
    warn_of_widening(reason)
    return float_matrix(weight)


@cache
def warn_of_widening(reason: str) -> None:
    """Log a warning, once for each reason."""
    logger.warning(
        "Some quantized weights are held in floats, and take as much memory as unquantized ones, "
        "because %s.",
        reason,
    )


def read_input_scale(files: TensorFiles, layer: str) -> Tensor:
    """Read the scale of a layer's inputs, where they have a fixed range."""
    scale = files.take(f"{layer}.input_scale", [1], [], dtypes=FLOATS).float().reshape(1)
    if not (0 < scale < torch.inf):
        files.refuse(f"{layer}.input_scale", f"is {scale.item()}, and must be above 0")
    return scale
