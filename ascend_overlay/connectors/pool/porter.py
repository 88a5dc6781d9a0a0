"""Takes parts of objects between a loan's blocks and the store, through staging."""

import time
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor

from ascend_overlay.connectors.failure import TransferError
from ascend_overlay.connectors.loan import Loan
from ascend_overlay.connectors.pool import objects
from ascend_overlay.connectors.pool.objects import Format, Section
from ascend_overlay.connectors.pool.store import Store
from ascend_overlay.connectors.transport.staging import Slot, Staging
from ascend_overlay.kv_cache.copier import BlockCopier, Span

_SLOT_BYTES = 8 * 2**20
_MAX_KEYS = 512  # in one call, well below Mooncake's queue for a peer


class DamageError(TransferError):
    pass


class Objects(NamedTuple):
    """Of one format."""

    format: Format
    positions: Mapping[str, Sequence[int]]  # by key. A state may be loaded into two.


class Porter:
    """`band` is some layers, or None for whole objects."""

    def __init__(self, store: Store, mover: BlockCopier, largest_part: int) -> None:
        self._store, self._mover = store, mover
        self.fetching_since: float | None = None
        slot_bytes = max(_SLOT_BYTES, largest_part)
        self._staging = Staging(2, slot_bytes, store.register, store.unregister)  # one each way

    def load(self, loan: Loan, wanted: Objects, band: Set[str] | None) -> None:
        sections = sections_in(wanted.format, band)
        for keys in self._batches(loan, wanted, sections):
            with self._staging.slot() as slot:
                rows, places = _rows(slot, len(keys), sections)
                with self._staging.receiving(slot), self._fetching():
                    if band is None:
                        self._store.get(keys, places, rows.shape[1])
                    else:
                        self._store.read(keys, places, rows.shape[1], sections[0].start)
                if not objects.is_intact(rows.numpy(), keys, sections):
                    raise DamageError("an object is damaged")
                for positions in zip(*(wanted.positions[key] for key in keys), strict=True):
                    loan.copy(self._mover.scatter, _spans(loan, positions, rows, sections))

    def save(self, loan: Loan, wanted: Objects, band: Set[str] | None) -> None:
        sections = sections_in(wanted.format, band)
        for keys in self._batches(loan, wanted, sections):
            with self._staging.slot() as slot:
                rows, places = _rows(slot, len(keys), sections)
                positions = [wanted.positions[key][0] for key in keys]
                loan.copy(self._mover.gather, _spans(loan, positions, rows, sections))
                objects.seal(rows.numpy(), keys, sections)
                if band is None:
                    self._store.put(keys, places, rows.shape[1])
                else:
                    self._store.write(keys, places, rows.shape[1], sections[0].start)

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        self.fetching_since = time.monotonic()
        try:
            yield
        finally:
            self.fetching_since = None

    def _batches(self, loan: Loan, wanted: Objects, sections: list[Section]) -> Iterator[list[str]]:
        keys = list(wanted.positions) if sections else []
        most = min(_MAX_KEYS, self._staging.slot_bytes // max(length_of(sections), 1))
        for first in range(0, len(keys), most):
            loan.check_open()
            yield keys[first : first + most]


def sections_in(format: Format, band: Set[str] | None) -> list[Section]:
    return [section for section in format.sections if band is None or section.layer in band]


def length_of(sections: list[Section]) -> int:
    return sections[-1].stop - sections[0].start if sections else 0


def _rows(slot: Slot, count: int, sections: list[Section]) -> tuple[Tensor, range]:
    length = length_of(sections)
    places = range(slot.address, slot.address + count * length, length)
    return slot.buffer[: count * length].view(count, length), places


def _spans(
    loan: Loan, positions: Sequence[int], rows: Tensor, sections: list[Section]
) -> list[Span]:
    first = sections[0].start
    return [
        Span(
            tensor,
            loan.ids(tensor, positions),
            0,
            tensor.width,
            rows.narrow(1, at - first, tensor.nbytes),
        )
        for section in sections
        for at, tensor in section.tensors
    ]
