"""A worker's thread that saves to the pool, behind the layers. No step waits for it."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ascend_overlay.connectors.errors import CALLED_OFF, TransferError, describe
from ascend_overlay.connectors.jobs import Loan
from ascend_overlay.connectors.pool.format import Format, Section, is_intact, seal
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
                if not is_intact(rows.numpy(), keys, sections):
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
                seal(rows.numpy(), keys, sections)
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


_STALL_SECONDS = 5.0
STALLED = f"the pool gave nothing for {_STALL_SECONDS:g} s"


class Loading:
    """Loads that advance together, a band at a time, and fail together."""

    def __init__(
        self, loads: list[tuple[Loan, list[Objects]]], bands: Sequence[Set[str] | None]
    ) -> None:
        self.loads, self.bands = loads, bands
        self.has_failed = False
        self._changed = threading.Condition()
        self._bands_done = 0

    def advance(self) -> None:
        with self._changed:
            self._bands_done += 1
            if self._bands_done == len(self.bands):
                self.end(None)
            self._changed.notify_all()

    def end(self, error: str | None) -> None:
        with self._changed:
            self.has_failed |= self._bands_done < len(self.bands)
            for loan, _ in self.loads:
                loan.end(error)
            self._changed.notify_all()

    def has_reached(self, bands: int, seconds: float) -> bool:
        """Or has failed."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self._bands_done >= bands or self.has_failed, seconds
            )


class Loader:
    """One thread, as Mooncake keeps one read session for each key, whoever began it."""

    def __init__(self, store: Store, porter: Porter) -> None:
        self._store, self._porter = store, porter
        self._thread = ThreadPoolExecutor(1, "kv-pool-load")
        self._queued: set[Loading] = set()

    def begin(self, loading: Loading) -> None:
        self._queued.add(loading)
        self._thread.submit(self._load, loading)
        self.fail_if_stalled()

    def wait_for(self, loading: Loading, bands: int) -> None:
        """Returns once so many are loaded, or the loading has failed and touches no block."""
        while not loading.has_reached(bands, 0.2):
            self.fail_if_stalled()
        for loan, _ in loading.loads if loading.has_failed else ():
            loan.wait_for_copies()

    def fail_if_stalled(self) -> None:
        """Mooncake may wait a minute for a frozen server. Nothing waits behind it that long."""
        if (since := self._porter.fetching_since) and time.monotonic() > since + _STALL_SECONDS:
            for loading in self._queued.copy():
                loading.end(STALLED)

    def close(self) -> None:
        self._thread.shutdown()

    def _load(self, loading: Loading) -> None:
        keys = list({k for _, own in loading.loads for each in own for k in each.positions})
        try:
            for band in loading.bands:
                for loan, _ in loading.loads:
                    loan.check_open()
                if band is not None:
                    self._store.begin_reading(keys)
                for loan, own in loading.loads:
                    for wanted in own:
                        self._porter.load(loan, wanted, band)
                loading.advance()
        except Exception as error:
            if isinstance(error, DamageError):  # or no save would ever replace it
                self._store.remove(keys)
            loading.end(describe(error))
        self._queued.discard(loading)
        if None not in loading.bands:
            self._store.end_reading(keys)


@dataclass(eq=False)
class Saving:
    loan: Loan
    objects: list[Objects]
    bands_written: int = 0
    unpublished: list[str] = field(default_factory=list)


class Saver:
    def __init__(self, store: Store, porter: Porter, bands: Sequence[Set[str]]) -> None:
        """With no bands, objects are put whole."""
        self._store, self._porter, self._bands = store, porter, bands
        self._thread = ThreadPoolExecutor(1, "kv-pool-save")

    def write_until(self, saving: Saving, bands: int) -> None:
        self._thread.submit(self._attempt, self._write_until, saving, bands)

    def conclude(self, saving: Saving, is_sound: bool) -> None:
        self._thread.submit(self._attempt, self._conclude, saving, is_sound)

    def close(self) -> None:
        self._thread.shutdown()

    def _attempt(self, work: Callable[[Saving, Any], None], saving: Saving, argument: Any) -> None:
        try:
            saving.loan.check_open()
            work(saving, argument)
        except Exception as error:
            saving.loan.end(describe(error))
            unpublished, saving.unpublished = saving.unpublished, []
            self._store.revoke(unpublished)

    def _write_until(self, saving: Saving, bands: int) -> None:
        for band in self._bands[saving.bands_written : bands]:
            if not saving.bands_written:
                saving.objects = [self._reserve(saving, each) for each in saving.objects]
            for each in saving.objects:
                self._porter.save(saving.loan, each, band)
            saving.bands_written += 1

    def _reserve(self, saving: Saving, wanted: Objects) -> Objects:
        ours = self._store.begin_writing(list(wanted.positions), wanted.format.nbytes)
        saving.unpublished += ours
        return _only(wanted, ours)

    def _conclude(self, saving: Saving, is_sound: bool) -> None:
        if not is_sound:
            raise TransferError(CALLED_OFF)
        if self._bands:
            self._write_until(saving, len(self._bands))  # Mooncake would publish it with gaps
            self._store.publish(saving.unpublished)
            saving.unpublished = []
        else:
            for each in saving.objects:
                there = self._store.has(keys := list(each.positions))
                new = [key for key, is_there in zip(keys, there, strict=True) if not is_there]
                self._porter.save(saving.loan, _only(each, new), None)
        saving.loan.end()


def _only(wanted: Objects, keys: list[str]) -> Objects:
    return wanted._replace(positions={key: wanted.positions[key] for key in keys})
