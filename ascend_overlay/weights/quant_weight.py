"""Reads a worker's part of a quantized matrix, and keeps it for the device's kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native.quantized import Rows, in_floats, unpack
from ascend_overlay.devices.op import Resolver
from ascend_overlay.devices.ops.linear import LINEAR
from ascend_overlay.devices.ops.quantized import LINEAR_OPS
from ascend_overlay.devices.shapes import RowShape, Scheme
from ascend_overlay.weights.description import SCHEMES
from ascend_overlay.weights.tensor_files import TensorFiles

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# Some schemes store these without needing them.
SUFFIXES = (
    *("deq_scale", "input_offset", "input_scale", "quant_bias"),
    *("scale_bias", "weight", "weight_offset", "weight_scale"),
)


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


class PreparedWeight:
    """Holds one matrix on the device, and multiplies by it once it has its kernel."""

    apply: Callable[[Rows], Tensor]

    def __init__(self, scheme: Scheme, matrix: QuantWeight, device: torch.device) -> None:
        self.scheme = scheme
        self.matrix = matrix.to(device)  # until the kernel has laid it out
        self.input_shape = RowShape(torch.get_default_dtype(), matrix.weight.shape[-1])

    def widen(self) -> None:
        """Hold an int4 matrix in int8 from now on. Its products stay the same."""
        packed = self.matrix.weight
        self.matrix = self.matrix._replace(weight=unpack(packed.cpu()).to(packed.device))
        self.scheme = Scheme.DYNAMIC

    def bind_kernel(self, resolver: Resolver) -> None:
        """Resolve the scheme's operator, and lay the matrix out for it."""
        if self.scheme is Scheme.FLOAT:
            linear = resolver.resolve(LINEAR, self.input_shape)
            weight = linear.prepack(self.matrix.weight)
            self.apply = lambda x: linear.apply(in_floats(x), weight, None)
        else:
            kernel = resolver.resolve(LINEAR_OPS[self.scheme], self.input_shape)
            prepacked = kernel.prepack(self.matrix)
            self.apply = lambda x: kernel.apply(x, prepacked)
        del self.matrix


class ReadsOwnTensors(ABC):
    """Marks a quantization method whose layer has no parameters for vLLM to load."""

    @abstractmethod
    def load(self, layer: nn.Module, files: TensorFiles) -> None:
        """Take the layer's tensors from the checkpoint."""

    def matrices(self) -> list[PreparedWeight]:
        """Return the matrices that `load` has read, until they have their kernels."""
        return []


def read_weight(
    files: TensorFiles, label: str, sources: Sequence[Source], columns: Shard
) -> tuple[Scheme, QuantWeight]:
    """Read a worker's part of a matrix to the host. The sources' rows follow one another."""
    scheme = SCHEMES[label]
    first, *others = parts = [_read_one(files, scheme, source, columns) for source in sources]
    for source, part in zip(sources[1:], others, strict=True):
        for name in ("input_scale", "input_offset") if scheme is Scheme.STATIC else ():
            if not torch.equal(getattr(part, name), getattr(first, name)):
                advice = "vLLM fuses these layers, so calibrate them together."
                files.refuse(f"{source.layer}.{name}", f"differs from {sources[0].layer}'s", advice)
    rows = ["weight", "scale", "int_bias"] if scheme is Scheme.STATIC else ["weight", "scale"]
    joined = {name: torch.cat([getattr(part, name) for part in parts]) for name in rows if others}
    return scheme, first._replace(**joined)


def as_floats(scheme: Scheme, matrix: QuantWeight) -> Tensor:
    weight = unpack(matrix.weight) if scheme is Scheme.INT4 else matrix.weight
    step = matrix.scale if matrix.input_scale is None else matrix.scale / matrix.input_scale
    return weight * step[:, None]


def read_dequantization_scale(files: TensorFiles, layer: str, rows: int) -> Tensor:
    """Read the float32 scales. Unless the model was bfloat16, each is in an int64's low half."""
    stored = files.take(f"{layer}.deq_scale", [rows], dtypes=(torch.float32, torch.int64))
    return stored.int().view(torch.float32) if stored.dtype == torch.int64 else stored


def read_input_range(files: TensorFiles, layer: str) -> tuple[Tensor, Tensor]:
    scale = files.take(f"{layer}.input_scale", [1], [], dtypes=FLOATS).float().reshape(1)
    offset = files.take(f"{layer}.input_offset", [1], []).float().reshape(1)
    if not (0 < scale < torch.inf):
        files.refuse(f"{layer}.input_scale", f"is {scale.item()}, and must be above 0")
    if not offset.isfinite() or offset != offset.round():
        files.refuse(f"{layer}.input_offset", f"is {offset.item()}, and must be a whole number")
    return scale, offset


def _read_one(files: TensorFiles, scheme: Scheme, source: Source, columns: Shard) -> QuantWeight:
    layer, rows = source.layer, source.rows
    packing = 2 if scheme is Scheme.INT4 else 1
    dtypes = FLOATS if scheme is Scheme.FLOAT else (torch.int8,)
    whole = files.take(f"{layer}.weight", [rows // packing, columns.total], dtypes=dtypes)
    if any(count % packing for share in source.segments for count in share):
        advice = "Lower --tensor-parallel-size."
        files.refuse(f"{layer}.weight", "packs its rows in pairs, which would be split", advice)
    weight = source.cut(columns.cut(whole, 1), packing)
    if scheme is Scheme.FLOAT:
        matrix = QuantWeight(weight.to(torch.get_default_dtype()), torch.ones(0, device="cpu"))
    elif scheme is Scheme.STATIC:
        matrix = _read_static(files, source, columns, whole, weight)
    else:
        name = f"{layer}.weight_scale"
        scale = _finite(files, name, files.take(name, [rows, 1], [rows], dtypes=FLOATS))
        matrix = QuantWeight(weight, source.cut(scale.flatten()).float())
    if (offset := f"{layer}.weight_offset") in files and files.take(offset).any():
        advice = "Asymmetric weights are not supported yet; export them with `symmetric: true`."
        files.refuse(offset, "is not zero", advice)
    files.discard(f"{layer}.{suffix}" for suffix in SUFFIXES)
    return matrix


def _read_static(
    files: TensorFiles, source: Source, columns: Shard, whole: Tensor, weight: Tensor
) -> QuantWeight:
    layer, rows = source.layer, source.rows
    step, offset = read_input_range(files, layer)
    scale = _finite(files, f"{layer}.deq_scale", read_dequantization_scale(files, layer, rows))
    int_bias = source.cut(files.take(f"{layer}.quant_bias", [rows], dtypes=(torch.int32,)))
    if columns.size < columns.total:
        # The bias cancels the input's offset. Each rank cancels its own columns' part: were it
        # all on one, the ranks' 16-bit results would be large numbers that nearly cancel.
        ours = int(offset) * weight.sum(1, dtype=torch.int32)
        everyones = int(offset) * source.cut(whole.sum(1, dtype=torch.int32))
        int_bias = int_bias + everyones - ours if columns.start == 0 else -ours
    return QuantWeight(weight, source.cut(scale), step, offset, int_bias)


def _finite(files: TensorFiles, name: str, values: Tensor) -> Tensor:
    if not values.isfinite().all():
        files.refuse(name, "holds values that are not finite")
    return values
