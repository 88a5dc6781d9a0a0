"""The pool's scheduler half, which decides what to load and what to save."""

import math
import os
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from vllm.v1.request import RequestStatus

from ascend_overlay.connectors.base import ConnectorScheduler, HandshakeMetadata
from ascend_overlay.connectors.cache_groups import Blocks, CacheGroup, pick
from ascend_overlay.connectors.clock import REAL_CLOCK, Clock
from ascend_overlay.connectors.errors import TransferFailure, TransferFailureKind
from ascend_overlay.connectors.hashing import PrefixHashes
from ascend_overlay.connectors.pool.format import ObjectFormat, formats_of
from ascend_overlay.connectors.pool.lookup import (
    Lookup,
    LookupClient,
    alignment_of,
    usable_positions,
)
from ascend_overlay.connectors.pool.settings import read_pool_settings, read_store_settings
from ascend_overlay.connectors.pool.store import Store
from ascend_overlay.connectors.pool.worker import (
    BlocksToInvalidate,
    CommitSave,
    FormatAssignment,
    Hashes,
    Load,
    PoolCommand,
    Save,
    Setup,
)
from ascend_overlay.logger import logger
from ascend_overlay.math_utils import round_up

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request

BACKLOG = 8  # steps whose saves have not ended
_CHECKPOINT_BLOCKS = 4
_SAVE_SECONDS = 20.0  # that a save may keep its blocks, after its step
_WARNING_SECONDS = 10.0
_INVALID_STATUSES = (RequestStatus.FINISHED_ERROR, RequestStatus.FINISHED_ABORTED)


@dataclass
class _RequestState:
    request: "Request"
    hashes: PrefixHashes
    lookup: Lookup | None = None
    may_load: bool = True
    cached: int = 0  # tokens found locally, when it was last asked
    to_load: int = 0
    saved: int = 0


@dataclass
class _UncommittedSave:
    request: "Request"
    stop: int
    preemptions: int


class PoolScheduler(ConnectorScheduler[PoolCommand]):
    def __init__(
        self,
        config: "VllmConfig",
        manager: "KVCacheManager",
        workers: list[HandshakeMetadata],
        clock: Clock = REAL_CLOCK,
    ) -> None:
        super().__init__(config, manager, workers, clock)
        transfer = config.kv_transfer_config
        self._settings = settings = read_pool_settings(transfer)
        self._speculates = config.speculative_config is not None
        self._saves = transfer.is_kv_producer or settings.save_decode_cache
        # With several stages, later steps would already have used a load when it fails.
        self.loads_async = config.parallel_config.pipeline_parallel_size > 1 or (
            settings.load_async and not settings.use_layerwise
        )
        self._alignment = alignment = alignment_of(self.groups)
        self._unit = math.gcd(*(group.block_size for group in self.groups))
        if self._saves and any(group.is_state for group in self.groups):
            interval = (
                settings.state_checkpoint_tokens
                or config.cache_config.prefix_cache_retention_interval
                or _CHECKPOINT_BLOCKS * alignment
            )
            self.state_interval = round_up(interval, alignment)
        self._shards = [worker.tensors for worker in workers]
        store_settings, _ = read_store_settings(os.environ)
        store = Store(store_settings, segment_bytes=0, clock=clock)
        self._lookups = LookupClient(store, self._choose_keys(), alignment, clock)
        if config.model_config.multimodal_config:
            logger.warning(
                "vLLM's hash of an image includes the model's name. From a prompt's first image "
                "on, only servers that were also started with %s can share blocks.",
                config.model_config.model,
            )
        self._entries: dict[str, _RequestState] = {}
        self._uncommitted: dict[int, _UncommittedSave] = {}
        self._backlog: dict[int, int] = {}  # each save's step
        self._deadlines: dict[int, float] = {}  # of the saves that have been committed
        self._steps = 0
        self._quiet_until: dict[TransferFailure, float] = {}  # for each cause

    def _choose_keys(self) -> list[ObjectFormat]:
        """Return the formats of the present weights, which the workers get with the next step."""
        formats = [
            formats_of(self.model, self.dtype, self.groups, shard, self.draft)
            for shard in self._shards
        ]
        self.metadata.commands.append(Setup(_assignments(formats)))
        logger.info("Pool keys begin with %s.", formats[0][0].prefix)
        return [each for own in formats for each in own]

    def wake_up(self, model: str) -> None:
        self.model = model
        self._lookups.use(self._choose_keys())
        for entry in self._entries.values():
            entry.lookup, entry.saved = None, 0

    def add(self, request: "Request") -> None:
        if not request.resumable:  # whose tokens can be replaced
            self._entries[request.request_id] = _RequestState(
                request, PrefixHashes(request, self._unit)
            )

    def get_num_new_matched_tokens(
        self, request: "Request", cached: int
    ) -> tuple[int | None, bool]:
        if (entry := self._entries.get(request.request_id)) is None:
            return 0, False
        entry.cached = cached
        stop = (request.num_tokens - 1) // self._alignment * self._alignment
        wants = self._settings.enable_lookup and not request.skip_reading_external_kv
        if not (wants and entry.may_load and stop > cached) or self._lookups.is_backing_off:
            return 0, False
        lookup = entry.lookup
        # An old answer will do: were an object gone since, its load would fail, and be computed.
        if not (lookup and lookup.start <= cached and lookup.stop == stop):
            lookup = entry.lookup = self._lookups.begin(entry.hashes, cached, stop, self.lookahead)
        if not self.wait_briefly(lookup.answered) and self.clock.now() <= lookup.deadline:
            return None, False
        if lookup.error or not lookup.answered.is_set():
            entry.may_load = False
            self._lookups.back_off()
            self.pinned_blocks.count_failure("in")
            self._warn("A lookup", lookup.error or TransferFailure("the master does not answer"))
            return 0, False
        hit = lookup.longest_hit(cached, self._alignment) - cached
        return hit, hit > 0 and self.loads_async

    def allocated(self, request: "Request", to_load: int) -> None:
        if (entry := self._entries.get(request.request_id)) is None:
            return
        entry.lookup = None
        if to_load:
            entry.to_load, entry.saved = to_load, entry.cached + to_load
            if self.loads_async:
                self._load(entry)

    def plan_step(self, step: "SchedulerOutput") -> None:
        self._steps += 1
        self._commit_saves()
        overdue = (job_id for job_id, last in self._deadlines.items() if last < self.clock.now())
        self.metadata.jobs_to_end |= dict.fromkeys(
            overdue, TransferFailure(f"it took over {_SAVE_SECONDS:g} s")
        )
        new = [self._entries.get(each.req_id) for each in step.scheduled_new_reqs]
        if batch := [entry for entry in new if entry and entry.to_load]:
            for each in batch:
                self._load(each)
            self.metadata.commands.append(BlocksToInvalidate(self._filled_for_new_requests(step)))
        for name in step.num_scheduled_tokens if self._may_save() else ():
            if entry := self._entries.get(name):
                self._save(entry, _end_of(entry.request, step))

    def finish(self, request: "Request") -> None:
        entry = self._entries.pop(request.request_id, None)
        is_sound = request.status not in _INVALID_STATUSES
        if entry and is_sound and self._settings.save_decode_cache and self._may_save():
            self._save(entry, _settled(request))  # what its last step put off

    def close(self) -> None:
        self._lookups.close()

    def _load(self, entry: _RequestState) -> None:
        """Start a load, within this step unless loads are asynchronous."""
        stop, entry.to_load = entry.cached + entry.to_load, 0
        tables = self.tables(entry.request)
        blocks = pick(tables, (group.needed(entry.cached, stop) for group in self.groups))
        hashes = self._hashes(entry, blocks)
        waiting = entry.request.request_id if self.loads_async else None
        spec = self.pinned_blocks.pin(blocks, "in", partial(self._loaded, entry), waiting)
        self.metadata.commands.append(Load(spec, hashes))

    def _loaded(self, entry: _RequestState, error: TransferFailure | None) -> None:
        if error:
            entry.may_load, entry.saved = False, 0
            self._warn("A load", error)
            if error.kind is TransferFailureKind.STALLED:
                self._lookups.back_off()

    def _filled_for_new_requests(self, step: "SchedulerOutput") -> set[int]:
        """Return the blocks that new requests load or compute in this step.

        Only a new request can have had a hit on blocks that another loads in the same step.
        """
        filled = set()
        for new in step.scheduled_new_reqs:
            entry = self._entries.get(new.req_id)
            cached = min(new.num_computed_tokens, entry.cached if entry else 0)
            for group, table in zip(self.groups, new.block_ids, strict=True):
                filled.update(table[cached // group.block_size :])
        return filled - {0}

    def _may_save(self) -> bool:
        has_room = len(set(self._backlog.values())) < BACKLOG
        return self._saves and has_room and not self._lookups.is_backing_off

    def _save(self, entry: _RequestState, end: int) -> None:
        """Start saving the blocks that are complete once `end` tokens are computed."""
        request = entry.request
        # A draft has no hash, nor has a token that is still on the card. Its block is saved later.
        end = min(end, request.num_tokens)
        stop = min(end, request.num_tokens - self.lookahead)
        if not self._settings.save_decode_cache:
            stop = min(stop, request.num_prompt_tokens)
        if stop // self._unit <= entry.saved // self._unit:
            return
        positions = []
        for group in self.groups:
            size = group.block_size
            full = range(entry.saved // size, stop // size)
            if group.is_state:  # which exists only where a step ends, or a verified draft does
                is_decoded = self._speculates and request.num_prompt_tokens < full.stop * size
                full = full[-1:] if is_decoded or (end == stop and end % size == 0) else full[:0]
            positions.append(usable_positions(group, full, self._alignment))
        entry.saved = stop
        blocks = _in_whole_kinds(self.groups, pick(self.tables(request), positions))
        if any(blocks):
            spec = self.pinned_blocks.pin(
                blocks, "out", lambda error: self._saved(spec.job_id, error)
            )
            self._backlog[spec.job_id] = self._steps
            self._uncommitted[spec.job_id] = _UncommittedSave(request, end, request.num_preemptions)
            self.metadata.commands.append(Save(spec, self._hashes(entry, blocks)))

    def _commit_saves(self) -> None:
        """Commit the saves whose step has ended, and revoke those whose blocks may be wrong.

        An overflow or a failed load ends or preempts a request. An abort can hide either.
        """
        for job_id, save in list(self._uncommitted.items()):
            request = save.request
            is_invalid = (
                request.status in _INVALID_STATUSES or request.num_preemptions != save.preemptions
            )
            if is_invalid or _settled(request) >= save.stop:
                del self._uncommitted[job_id]
                if job_id in self._backlog:  # else it has failed already
                    self._deadlines[job_id] = self.clock.now() + _SAVE_SECONDS
                self.metadata.commands.append(CommitSave(job_id, not is_invalid))
                if is_invalid and (entry := self._entries.get(request.request_id)):
                    entry.saved = 0

    def _saved(self, job_id: int, error: TransferFailure | None) -> None:
        del self._backlog[job_id]
        self._deadlines.pop(job_id, None)
        if error:
            self._warn("A save", error)

    def _hashes(self, entry: _RequestState, blocks: Blocks) -> Hashes:
        return {
            (group, is_draft): {
                p: entry.hashes.with_lookahead(
                    (p + 1) * group.block_size, self.lookahead * is_draft
                )
                for p in ids
            }
            for group, ids in zip(self.groups, blocks, strict=True)
            for is_draft in ([False, True] if self.draft else [False])
        }

    def _warn(self, subject: str, error: TransferFailure) -> None:
        now = self.clock.now()
        self._quiet_until = {cause: end for cause, end in self._quiet_until.items() if end > now}
        if not error.is_cancelled and error not in self._quiet_until:
            self._quiet_until[error] = now + _WARNING_SECONDS
            logger.warning("%s in the KV pool failed, as %s. No answer changes.", subject, error)


def _end_of(request: "Request", step: "SchedulerOutput") -> int:
    return request.num_computed_tokens + step.num_scheduled_tokens[request.request_id]


def _settled(request: "Request") -> int:
    """Return how many of a request's tokens are computed, in steps whose outputs have come."""
    return request.num_computed_tokens - request.num_in_flight_tokens


def _in_whole_kinds(groups: list[CacheGroup], blocks: Blocks) -> Blocks:
    """Keep only the positions that all equal groups have, as an object holds all their layers."""
    pairs = list(zip(groups, blocks, strict=True))
    return tuple(
        {p: block for p, block in ids.items() if all(p in i for g, i in pairs if g == group)}
        for group, ids in pairs
    )


def _assignments(formats: list[list[ObjectFormat]]) -> list[list[FormatAssignment]]:
    holders: dict[str, list[int]] = {}
    for worker, own in enumerate(formats):
        for each in own:
            holders.setdefault(each.prefix, []).append(worker)
    return [
        [
            FormatAssignment(each, holders[each.prefix].index(worker), len(holders[each.prefix]))
            for each in own
        ]
        for worker, own in enumerate(formats)
    ]
