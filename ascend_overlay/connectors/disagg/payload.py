"""Packs blocks, or a probe, into a staging slot, and unpacks them."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.connectors.jobs import TransferJob
from ascend_overlay.connectors.transport.messages import Chunk
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import BlockCopier, Span
from ascend_overlay.math_utils import round_up

ALIGNMENT = 8  # of each piece, so that it can be viewed as any dtype


class Payload(Protocol):
    """The contents of one staging slot."""

    nbytes: int

    def pack(self, buffer: Tensor) -> None: ...

    def unpack(self, buffer: Tensor) -> None: ...


def padded(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


class BlockPayload:
    """Chunks of a job's blocks, packed end to end. They may be a peer's, so are checked."""

    def __init__(
        self,
        copier: BlockCopier,
        tensors: Mapping[str, BlockBytes],
        job: TransferJob,
        pieces: Sequence[Chunk],
    ) -> None:
        self._copier, self._job = copier, job
        self._places = []
        self.nbytes = 0
        for piece in pieces:
            tensor = tensors.get(piece.tensor)
            if not (tensor and piece.blocks and 0 < piece.width <= tensor.width - piece.column):
                raise TransferError(f"{piece} lies outside this worker's cache")
            ids = job.ids(tensor, range(piece.first, piece.first + piece.blocks))
            self._places.append((tensor, ids, piece, self.nbytes))
            self.nbytes += padded(piece.blocks * tensor.rows * piece.width)

    def pack(self, buffer: Tensor) -> None:
        self._job.copy(self._copier.gather, self._spans(buffer))

    def unpack(self, buffer: Tensor) -> None:
        self._job.copy(self._copier.scatter, self._spans(buffer))

    def _spans(self, buffer: Tensor) -> list[Span]:
        spans = []
        for tensor, ids, piece, start in self._places:
            size = tensor.rows * piece.width
            part = buffer[start : start + len(ids) * size].view(len(ids), size)
            spans.append(Span(tensor, ids, piece.column, piece.width, part))
        return spans


class ProbePayload:
    """Random bytes that test a channel. Each has a new seed, so stale bytes cannot pass."""

    nbytes = 2**16

    def __init__(self, seed: str) -> None:
        generator = torch.Generator().manual_seed(int.from_bytes(seed.encode()[:7]))
        self._values = torch.randint(256, (self.nbytes,), generator=generator, dtype=torch.uint8)

    def pack(self, buffer: Tensor) -> None:
        buffer[: self.nbytes].copy_(self._values)

    def unpack(self, buffer: Tensor) -> None:
        if not torch.equal(buffer[: self.nbytes].cpu(), self._values):
            raise TransferError("the test pattern arrived damaged")
