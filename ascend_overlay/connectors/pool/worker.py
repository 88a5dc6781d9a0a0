"""The pool's worker half, which makes layers wait for their loads and starts their saves."""

import os
from collections.abc import Sequence, Set
from typing import TYPE_CHECKING, NamedTuple

from ascend_overlay.connectors.base import ConnectorWorker, WorkerContext
from ascend_overlay.connectors.cache_groups import CacheGroup
from ascend_overlay.connectors.clock import REAL_CLOCK, Clock
from ascend_overlay.connectors.jobs import TransferSpec
from ascend_overlay.connectors.pool.format import ObjectFormat, divide_into_layer_chunks
from ascend_overlay.connectors.pool.io import (
    LoadBatch,
    Loader,
    ObjectIO,
    Objects,
    PendingSave,
    Saver,
    length_of,
    sections_in,
)
from ascend_overlay.connectors.pool.settings import read_pool_settings, read_store_settings
from ascend_overlay.connectors.pool.store import Store
from ascend_overlay.logger import logger

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig

# For each kind of cache, and whether it is a draft's: block hashes by position.
Hashes = dict[tuple[CacheGroup, bool], dict[int, str]]


class FormatAssignment(NamedTuple):
    """One of a worker's formats. Workers with the same heads take turns to write its objects."""

    format: ObjectFormat
    turn: int
    turns: int


class Setup(NamedTuple):
    """Gives the workers their formats, at first and after sleep, so that all have the same keys."""

    assignments: list[list[FormatAssignment]]  # each worker's


class Load(NamedTuple):
    spec: TransferSpec
    hashes: Hashes


class Save(NamedTuple):
    spec: TransferSpec
    hashes: Hashes


class CommitSave(NamedTuple):
    """Says whether the step that computed a save's blocks ended without error on every worker."""

    job_id: int
    is_valid: bool


class BlocksToInvalidate(NamedTuple):
    """Names the blocks that are wrong if one of this step's loads fails."""

    ids: set[int]


PoolCommand = Setup | Load | Save | CommitSave | BlocksToInvalidate


class PoolWorker(ConnectorWorker[PoolCommand]):
    def __init__(
        self, transfer_config: "KVTransferConfig", context: WorkerContext, clock: Clock = REAL_CLOCK
    ) -> None:
        super().__init__(transfer_config, context)
        self._clock = clock
        self._is_layerwise = read_pool_settings(transfer_config).use_layerwise
        settings, _ = read_store_settings(os.environ)
        self._store = Store(settings, settings.global_segment_size, clock)
        if size := settings.global_segment_size:
            logger.info(
                "This worker's memory grows by up to %d MiB as the pool fills "
                "(global_segment_size).",
                size // 2**20,
            )
        self._saves: dict[int, PendingSave] = {}  # by job id, until they are committed
        # These are the current step's.
        self._batch: LoadBatch | None = None
        self._blocks_to_invalidate: set[int] = set()
        self._new_saves: list[PendingSave] = []
        self._uncomputed: list[set[str]] = []  # the layers left in each chunk
        self._assignments: list[FormatAssignment] = []  # empty until Setup has come

    def _set_up(self, assignments: list[FormatAssignment]) -> None:
        is_set_up = bool(self._assignments)
        self._assignments, formats = assignments, [assignment.format for assignment in assignments]
        if is_set_up:  # only the keys change, and Mooncake still has the staging buffers
            return
        self._layer_chunks = divide_into_layer_chunks(formats) if self._is_layerwise else []
        self._chunk_of = {
            layer: n for n, layer_chunk in enumerate(self._layer_chunks) for layer in layer_chunk
        }
        self._parts: list[Set[str] | None] = [*self._layer_chunks] or [None]
        sizes = [
            length_of(sections_in(each, layer_chunk))
            for each in formats
            for layer_chunk in self._parts
        ]
        object_io = ObjectIO(self._store, self.copier, max(sizes, default=0), self._clock)
        self._loader = Loader(self._store, object_io, self.device)
        self._saver = Saver(self._store, object_io, self.device, self._layer_chunks)

    def handle_commands(self, commands: Sequence[PoolCommand]) -> None:
        needed_now = []
        for command in commands:
            if isinstance(command, Setup):
                self._set_up(command.assignments[self.context.worker_index])
            elif isinstance(command, BlocksToInvalidate):
                self._blocks_to_invalidate = command.ids
            elif isinstance(command, CommitSave):
                save = self._saves.pop(command.job_id)
                save.job.order_after(self.copier.record_model_event())
                self._saver.commit(save, command.is_valid)
            elif isinstance(command, Save):
                save = PendingSave(
                    self.start_job(command.spec), self._objects(command.hashes, for_saving=True)
                )
                self._saves[command.spec.job_id] = save
                self._new_saves.append(save)
            else:
                load = self.start_job(command.spec), self._objects(command.hashes, for_saving=False)
                if command.spec.waiting_request_id:
                    self._loader.begin(LoadBatch([load], self._parts))
                else:
                    needed_now.append(load)
        if needed_now:
            self._batch = LoadBatch(needed_now, self._parts)
            self._loader.begin(self._batch)
        if self._new_saves:
            self._uncomputed = [set(layer_chunk) for layer_chunk in self._layer_chunks]

    def before_layer(self, layer: str) -> None:
        if self._batch:
            layer_chunks = self._chunk_of.get(layer, len(self._parts) - 1) + 1
            self._loader.wait_for(self._batch, layer_chunks)

    def after_layer(self, layer: str) -> None:
        if not self._uncomputed:
            return
        layer_chunk = self._uncomputed[self._chunk_of[layer]]
        layer_chunk.discard(layer)
        if not layer_chunk:
            done = next(
                (n for n, left in enumerate(self._uncomputed) if left), len(self._layer_chunks)
            )
            event = self.copier.record_model_event()
            for save in self._new_saves:
                save.job.order_after(event, self._layer_chunks[self._chunk_of[layer]])
                self._saver.write_until(save, done)

    def end_step(self) -> None:
        if self._assignments:
            self._loader.fail_if_stalled()
        if self._batch:
            self._loader.wait_for(self._batch, len(self._parts))
            if self._batch.has_failed:
                self.invalid_blocks = self._blocks_to_invalidate
        self._batch, self._new_saves, self._uncomputed = None, [], []

    def close(self) -> None:
        super().close()
        for save in self._saves.values():
            self._saver.commit(save, is_valid=False)
        if self._assignments:
            self._loader.close()
            self._saver.close()
        self._store.close()

    def _objects(self, hashes: Hashes, for_saving: bool) -> list[Objects]:
        found = []
        for format, turn, turns in self._assignments:
            positions = {
                format.key(block_hash): position
                for position, block_hash in hashes[format.group, format.is_draft].items()
                if not for_saving or position % turns == turn
            }
            if positions:
                found.append(Objects(format, positions))
        return found
