"""Turns a matrix of integers with scales, however it was stored, into a kernel's scheme."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ascend_overlay.devices.kernels import QuantWeight
from ascend_overlay.devices.native.quantized import pack
from ascend_overlay.devices.shapes import Scheme
from ascend_overlay.weights.quant_weight import Matrix, Shard, Source, as_floats, widened_matrix
from ascend_overlay.weights.tensor_files import TensorFiles

_GROUP_ALIGNMENT = 32  # of the chips' matmuls


class Integers(NamedTuple):
    """Holds a whole matrix, in which q stands for (q + offset) * scale."""

    values: Tensor  # int8 [outputs, inputs]
    bits: int
    scale: Tensor  # float32 [outputs, groups], as is the offset
    offset: Tensor | None  # None in a symmetric format
    groups: Tensor  # int64 [inputs]: the group of each


def even_groups(num_inputs: int, group_size: int) -> Tensor:
    """Return each input's group. A size below 1 stands for a single group."""
    return torch.arange(num_inputs, device="cpu") // (group_size if group_size > 0 else num_inputs)


def read_groups(files: TensorFiles, name: str, even: Tensor) -> Tensor:
    """Read each input's group, which activation ordering has made a permutation of `even`."""
    groups = files.take(name, even.shape, dtypes=(torch.int32, torch.int64)).long()
    if not torch.equal(groups.sort().values, even):
        files.refuse(name, "does not divide the inputs into groups of group_size")
    return groups


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Return the unsigned fields of int32 [rows, words], lowest first, less 2 ** (bits - 1)."""
    fields = words.contiguous().view(torch.uint8)
    if bits == 4:
        fields = torch.stack((fields & 15, fields >> 4), -1).flatten(-2)
    return (fields - 2 ** (bits - 1)).view(torch.int8)


def cut_integers(
    whole: Integers, source: Source, columns: Shard, *, rounds_inputs: bool = False
) -> Matrix:
    """Return a worker's part. `rounds_inputs` says that the format rounds each token to int8.

    The kernels take equal groups of neighbouring columns. So the columns are sorted by group, and
    groups that the worker has only in part are divided: columns 96 to 191, in groups of 128, are
    runs of 32 and 64, which become three groups of 32.
    """
    values, groups, order = (
        source.cut(columns.cut(whole.values, 1)),
        columns.cut(whole.groups),
        None,
    )
    if (groups.diff() < 0).any():
        groups, order = groups.sort(stable=True)
        values = values[:, order]
    size = int(np.gcd.reduce(groups.unique_consecutive(return_counts=True)[1].numpy()))
    scale = source.cut(whole.scale)[:, groups[::size]]
    is_int4 = whole.bits == 4 and len(values) % 2 == 0
    weight = pack(values) if is_int4 else values
    by_row = whole.scale.shape[1] == 1 and whole.offset is None
    if by_row and rounds_inputs:
        return Scheme.INT4 if is_int4 else Scheme.DYNAMIC, QuantWeight(weight, scale.flatten())
    if by_row and not is_int4:
        return Scheme.WEIGHT_ONLY, QuantWeight(weight, scale.flatten())

    offset = torch.zeros_like(scale)
    if whole.offset is not None:
        offset = source.cut(whole.offset)[:, groups[::size]]
    int4_scheme = Scheme.W4A8_BY_GROUP if rounds_inputs else Scheme.W4A16
    scheme = int4_scheme if is_int4 else Scheme.W8A16_BY_GROUP
    matrix = QuantWeight(weight, scale, offset=offset, input_order=order)
    if size < columns.size and size % _GROUP_ALIGNMENT:
        reason = f"a worker's groups of inputs are no multiples of {_GROUP_ALIGNMENT}"
        return widened_matrix(as_floats(scheme, matrix), reason)
    return scheme, matrix
