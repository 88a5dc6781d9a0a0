"""Says which of the model's heads a block's bytes hold, so that other workers can use them."""

import re
from collections.abc import Iterable
from typing import NamedTuple


class BlockRows(NamedTuple):
    """Says how the values of one block of one cache tensor divide into rows and heads."""

    order: str  # of the values within a head
    rows: int
    segments: list[tuple[int, int]]  # of a row: (the whole model's heads, the values of one)


class HeadShard(NamedTuple):
    """Describes a worker's part of some heads. They lie side by side in each row of a block."""

    total: int  # in the whole model
    first: int
    held: int
    nbytes: int  # of one head in one row

    @classmethod
    def of(cls, total: int, nbytes: int, rank: int, ranks: int) -> "HeadShard":
        """Return a rank's part. With fewer heads than ranks, neighbours hold the same one."""
        return cls(total, rank * total // ranks, max(total // ranks, 1), nbytes)


class BlockBytes(NamedTuple):
    """Describes one block of one cache tensor. Pool keys hash these fields by position."""

    layer: str
    part: int  # K is 0 and V is 1
    group: int  # whose block ids the layer uses
    dtype: str
    order: str  # of the values within a head
    rows: int
    segments: tuple[HeadShard, ...]  # a convolution's state has three: queries, keys and values

    @property
    def name(self) -> str:
        return f"{self.layer}/{self.part}"

    @property
    def width(self) -> int:
        return sum(run.held * run.nbytes for run in self.segments)

    @property
    def nbytes(self) -> int:
        return self.rows * self.width


def in_model_order(tensors: Iterable[BlockBytes]) -> list[BlockBytes]:
    def place(tensor: BlockBytes) -> tuple[list[int], str, int]:
        return [int(n) for n in re.findall(r"\b\d+\b", tensor.layer)], tensor.layer, tensor.part

    return sorted(tensors, key=place)
