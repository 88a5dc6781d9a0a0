"""Loads objects from the pool and saves them, in two threads of each worker."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from torch import Tensor

from ascend_overlay.connectors.clock import REAL_CLOCK, Clock
from ascend_overlay.connectors.errors import (
    CANCELLED,
    TransferError,
    TransferFailure,
    TransferFailureKind,
    failure_of,
)
from ascend_overlay.connectors.jobs import TransferJob
from ascend_overlay.connectors.pool.format import ObjectFormat, Section, is_intact, write_checksums
from ascend_overlay.connectors.pool.store import Store
from ascend_overlay.connectors.transport.staging import Slot, Staging
from ascend_overlay.devices.interface import Device
from ascend_overlay.kv_cache.copier import BlockCopier, Span

_T = TypeVar("_T")

_SLOT_BYTES = 8 * 2**20
_MAX_KEYS = 512  # in one call, well below Mooncake's queue for a peer


class CorruptObjectError(TransferError):
    """An object's check word is wrong."""


class Objects(NamedTuple):
    """Some objects of one format, with the positions of their blocks."""

    format: ObjectFormat
    positions: Mapping[str, int]  # by key


class ObjectIO:
    """Copies objects between a job's blocks and the store, through staging slots.

    A `layer_chunk` names the layers to copy, and None means whole objects.
    """

    def __init__(
        self, store: Store, copier: BlockCopier, largest_part: int, clock: Clock = REAL_CLOCK
    ) -> None:
        self._clock = clock
        self._store, self._copier = store, copier
        self._fetching_since: float | None = None
        slot_bytes = max(_SLOT_BYTES, largest_part)
        # One slot each way.
        self._staging = Staging(
            2, slot_bytes, store.register, store.unregister, pin=copier.allocate_pinned
        )

    def load(self, job: TransferJob, wanted: Objects, layer_chunk: Set[str] | None) -> None:
        sections = sections_in(wanted.format, layer_chunk)
        for keys in self._batches(job, wanted, sections):
            with self._staging.slot() as slot:
                rows, places = _rows(slot, len(keys), sections)
                with self._staging.receiving(slot), self._fetching():
                    if layer_chunk is None:
                        self._store.get(keys, places, rows.shape[1])
                    else:
                        self._store.read(keys, places, rows.shape[1], sections[0].start)
                if not is_intact(rows.numpy(), keys, sections):
                    raise CorruptObjectError("an object is damaged")
                positions = [wanted.positions[key] for key in keys]
                job.copy(self._copier.scatter, _spans(job, positions, rows, sections))

    def save(self, job: TransferJob, wanted: Objects, layer_chunk: Set[str] | None) -> None:
        sections = sections_in(wanted.format, layer_chunk)
        for keys in self._batches(job, wanted, sections):
            with self._staging.slot() as slot:
                rows, places = _rows(slot, len(keys), sections)
                positions = [wanted.positions[key] for key in keys]
                job.copy(self._copier.gather, _spans(job, positions, rows, sections))
                write_checksums(rows.numpy(), keys, sections)
                if layer_chunk is None:
                    self._store.put(keys, places, rows.shape[1])
                else:
                    self._store.write(keys, places, rows.shape[1], sections[0].start)

    def is_stalled(self) -> bool:
        """Return whether a read from the pool has gone on for too long."""
        since = self._fetching_since
        return since is not None and self._clock.now() > since + _STALL_SECONDS

    @contextmanager
    def _fetching(self) -> Iterator[None]:
        self._fetching_since = self._clock.now()
        try:
            yield
        finally:
            self._fetching_since = None

    def _batches(
        self, job: TransferJob, wanted: Objects, sections: list[Section]
    ) -> Iterator[list[str]]:
        keys = list(wanted.positions) if sections else []
        most = min(_MAX_KEYS, self._staging.slot_bytes // max(length_of(sections), 1))
        for first in range(0, len(keys), most):
            job.check_open()
            yield keys[first : first + most]


def sections_in(format: ObjectFormat, layer_chunk: Set[str] | None) -> list[Section]:
    return [
        section
        for section in format.sections
        if layer_chunk is None or section.layer in layer_chunk
    ]


def length_of(sections: list[Section]) -> int:
    return sections[-1].stop - sections[0].start if sections else 0


def _rows(slot: Slot, count: int, sections: list[Section]) -> tuple[Tensor, range]:
    length = length_of(sections)
    places = range(slot.address, slot.address + count * length, length)
    return slot.buffer[: count * length].view(count, length), places


def _spans(
    job: TransferJob, positions: Sequence[int], rows: Tensor, sections: list[Section]
) -> list[Span]:
    first = sections[0].start
    return [
        Span(
            tensor,
            job.ids(tensor, positions),
            0,
            tensor.width,
            rows.narrow(1, at - first, tensor.nbytes),
        )
        for section in sections
        for at, tensor in section.tensors
    ]


_STALL_SECONDS = 5.0
_STALLED = TransferFailure(
    f"the pool gave nothing for {_STALL_SECONDS:g} s", TransferFailureKind.STALLED
)


class LoadBatch:
    """Loads that advance together, one layer chunk at a time, and fail together."""

    def __init__(
        self,
        loads: list[tuple[TransferJob, list[Objects]]],
        layer_chunks: Sequence[Set[str] | None],
    ) -> None:
        self.loads, self.layer_chunks = loads, layer_chunks
        self.has_failed = False
        self._changed = threading.Condition()
        self._chunks_done = 0

    def advance(self) -> None:
        with self._changed:
            self._chunks_done += 1
            if self._chunks_done == len(self.layer_chunks):
                self.end(None)
            self._changed.notify_all()

    def end(self, error: TransferFailure | None) -> None:
        with self._changed:
            self.has_failed |= self._chunks_done < len(self.layer_chunks)
            for job, _ in self.loads:
                job.end(error)
            self._changed.notify_all()

    def has_reached(self, layer_chunks: int, seconds: float) -> bool:
        """Wait until so many chunks are loaded or the load fails. Return False on timeout."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self._chunks_done >= layer_chunks or self.has_failed, seconds
            )


class Loader:
    """Loads ahead of the layers. It has one thread, as Mooncake keeps one read session a key."""

    def __init__(self, store: Store, object_io: ObjectIO, device: Device) -> None:
        self._store, self._object_io = store, object_io
        self._thread = ThreadPoolExecutor(1, "kv-pool-load", device.enter_thread)
        self._queued: set[LoadBatch] = set()

    def begin(self, batch: LoadBatch) -> None:
        self._queued.add(batch)
        self._thread.submit(self._load, batch)
        self.fail_if_stalled()

    def wait_for(self, batch: LoadBatch, layer_chunks: int) -> None:
        """Wait until so many chunks are loaded, or the batch has failed and touches no block."""
        while not batch.has_reached(layer_chunks, 0.2):
            self.fail_if_stalled()
        for job, _ in batch.loads if batch.has_failed else ():
            job.wait_for_copies()

    def fail_if_stalled(self) -> None:
        """Fail all queued loads if a read hangs. Mooncake may wait a minute for a frozen server."""
        if self._object_io.is_stalled():
            for batch in self._queued.copy():
                batch.end(_STALLED)

    def close(self) -> None:
        self._thread.shutdown()

    def _load(self, batch: LoadBatch) -> None:
        keys = list({k for _, own in batch.loads for each in own for k in each.positions})
        try:
            for layer_chunk in batch.layer_chunks:
                for job, _ in batch.loads:
                    job.check_open()
                if layer_chunk is not None:
                    self._store.begin_reading(keys)
                for job, own in batch.loads:
                    for wanted in own:
                        self._object_io.load(job, wanted, layer_chunk)
                batch.advance()
        except Exception as error:
            if isinstance(error, CorruptObjectError):  # or no save would ever replace it
                self._store.remove(keys)
            batch.end(failure_of(error))
        self._queued.discard(batch)
        if None not in batch.layer_chunks:
            self._store.end_reading(keys)


@dataclass(eq=False)
class PendingSave:
    job: TransferJob
    objects: list[Objects]
    chunks_written: int = 0
    unpublished: list[str] = field(default_factory=list)


class Saver:
    """Saves computed blocks to the pool, in a thread that no step waits for."""

    def __init__(
        self, store: Store, object_io: ObjectIO, device: Device, layer_chunks: Sequence[Set[str]]
    ) -> None:
        """With no `layer_chunks`, objects are written whole, when they are committed."""
        self._store, self._object_io, self._layer_chunks = store, object_io, layer_chunks
        self._thread = ThreadPoolExecutor(1, "kv-pool-save", device.enter_thread)

    def write_until(self, save: PendingSave, layer_chunks: int) -> None:
        """Queue the writing of the first so many layer chunks."""
        self._thread.submit(self._attempt, self._write_until, save, layer_chunks)

    def commit(self, save: PendingSave, is_valid: bool) -> None:
        """Queue the publishing of a save's objects, or their revoking if it is not valid."""
        self._thread.submit(self._attempt, self._commit, save, is_valid)

    def close(self) -> None:
        self._thread.shutdown()

    def _attempt(
        self, work: Callable[[PendingSave, _T], None], save: PendingSave, argument: _T
    ) -> None:
        try:
            save.job.check_open()
            work(save, argument)
        except Exception as error:
            save.job.end(failure_of(error))
            unpublished, save.unpublished = save.unpublished, []
            self._store.revoke(unpublished)

    def _write_until(self, save: PendingSave, layer_chunks: int) -> None:
        for layer_chunk in self._layer_chunks[save.chunks_written : layer_chunks]:
            if not save.chunks_written:
                save.objects = [self._reserve(save, each) for each in save.objects]
            for each in save.objects:
                self._object_io.save(save.job, each, layer_chunk)
            save.chunks_written += 1

    def _reserve(self, save: PendingSave, wanted: Objects) -> Objects:
        ours = self._store.begin_writing(list(wanted.positions), wanted.format.nbytes)
        save.unpublished += ours
        return _only(wanted, ours)

    def _commit(self, save: PendingSave, is_valid: bool) -> None:
        if not is_valid:
            raise TransferError(CANCELLED)
        if self._layer_chunks:
            self._write_until(save, len(self._layer_chunks))  # Mooncake would publish it with gaps
            self._store.publish(save.unpublished)
            save.unpublished = []
        else:
            for each in save.objects:
                there = self._store.has(keys := list(each.positions))
                new = [key for key, is_there in zip(keys, there, strict=True) if not is_there]
                self._object_io.save(save.job, _only(each, new), None)
        save.job.end()


def _only(wanted: Objects, keys: list[str]) -> Objects:
    return wanted._replace(positions={key: wanted.positions[key] for key in keys})
