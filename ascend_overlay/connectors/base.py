"""The base of our KV connectors, which passes vLLM's calls to a scheduler half or a worker half."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, NamedTuple, TypeVar

from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
    KVConnectorWorkerMetadata,
    SupportsHMA,
)
from vllm.v1.core.single_type_kv_cache_manager import MambaManager

from ascend_overlay.connectors.cache_groups import Blocks, CacheGroup
from ascend_overlay.connectors.clock import REAL_CLOCK, Clock
from ascend_overlay.connectors.draft_cache import DraftCache
from ascend_overlay.connectors.errors import CANCELLED, TransferFailure
from ascend_overlay.connectors.hashing import identify_draft, identify_model
from ascend_overlay.connectors.jobs import (
    PinnedBlockTracker,
    TransferJob,
    TransferResult,
    TransferSpec,
)
from ascend_overlay.connectors.metrics import TransferMetrics, TransferStats
from ascend_overlay.connectors.shard import describe_shard
from ascend_overlay.connectors.transport.messages import Endpoint
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.selection import current_device
from ascend_overlay.kv_cache.allocation import LayerCache
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import BlockCopier

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig, VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request

# How long each step may wait for answers that usually come at once. Another step would cost more.
_WAIT_BUDGET_SECONDS = 0.005
_FAR = 2**40  # tokens, beyond any window

Command = TypeVar("Command")  # what one kind of connector's scheduler sends to its workers


@dataclass
class HandshakeMetadata(KVConnectorHandshakeMetadata):
    """What each worker tells its scheduler at start-up."""

    tensors: list[BlockBytes]
    model: str | None = None  # only the first worker reads the files
    endpoint: Endpoint | None = None
    draft: DraftCache | None = None  # from the first worker too


@dataclass
class ConnectorMetadata(KVConnectorMetadata, Generic[Command]):
    """What the scheduler sends to every worker with each step."""

    commands: list[Command] = field(default_factory=list)
    jobs_to_end: dict[int, TransferFailure | None] = field(default_factory=dict)  # by job id


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    """The results of the jobs that workers finished in a step."""

    items: list[TransferResult]

    def aggregate(self, other: "WorkerMetadata") -> "WorkerMetadata":
        return WorkerMetadata(self.items + other.items)


class WorkerContext(NamedTuple):
    """What a connector's worker half is given once the KV cache is allocated."""

    device: Device
    copier: BlockCopier
    tensors: list[BlockBytes]
    worker_index: int  # among the engine's workers, by pipeline stage and then by rank
    draft_layers: frozenset[str] = frozenset()


class ConnectorScheduler(ABC, Generic[Command]):
    """The half of a connector that runs in vLLM's scheduler, and decides which blocks move."""

    def __init__(
        self,
        config: "VllmConfig",
        manager: "KVCacheManager",
        workers: list[HandshakeMetadata],
        clock: Clock = REAL_CLOCK,
    ) -> None:
        self.clock = clock
        self.manager, self.groups = manager, _groups_of(manager)
        self.model, self.dtype = str(workers[0].model), str(config.model_config.dtype)
        self.draft = workers[0].draft
        # How many tokens after a block the draft's keys and values in it depend on.
        self.lookahead: int = manager.block_pool.num_hash_lookahead_tokens
        self.pinned_blocks = PinnedBlockTracker(manager.block_pool, len(workers))
        self.metadata: ConnectorMetadata[Command] = ConnectorMetadata()
        self.failures: dict[str, str] = {}  # the message for the client, by request id
        self.state_interval: int | None = None  # prefill steps must end on its multiples
        self._wait_budget = _WAIT_BUDGET_SECONDS

    def build_connector_meta(self, step: "SchedulerOutput") -> ConnectorMetadata[Command]:
        """Return what the workers must do in `step`."""
        self.plan_step(step)
        metadata, self.metadata = self.metadata, ConnectorMetadata()
        self._wait_budget = _WAIT_BUDGET_SECONDS
        return metadata

    def wait_briefly(self, answer: threading.Event) -> bool:
        """Wait for `answer` within this step's budget, and return whether it has come."""
        began = time.monotonic()
        answer.wait(max(self._wait_budget, 0))
        self._wait_budget -= time.monotonic() - began
        return answer.is_set()

    def tables(self, request: "Request") -> tuple[list[int], ...]:
        return self.manager.get_block_ids(request.request_id)

    @abstractmethod
    def wake_up(self, model: str) -> None:
        """Go on after sleep, with weights of this digest. No transfer is under way."""

    @abstractmethod
    def add(self, request: "Request") -> None:
        """Take note of a new request."""

    @abstractmethod
    def get_num_new_matched_tokens(
        self, request: "Request", cached: int
    ) -> tuple[int | None, bool]:
        """Return how many tokens beyond `cached` can be loaded, and whether asynchronously.

        With None for the count, vLLM asks again in a later step.
        """

    @abstractmethod
    def allocated(self, request: "Request", to_load: int) -> None:
        """Act on the blocks that vLLM has allocated, of which `to_load` tokens are to be loaded."""

    @abstractmethod
    def plan_step(self, step: "SchedulerOutput") -> None:
        """Add this step's commands to `metadata`."""

    @abstractmethod
    def finish(self, request: "Request") -> dict[str, Any] | None:
        """Forget a finished request, and return the kv_transfer_params of its response."""

    @abstractmethod
    def close(self) -> None: ...


class ConnectorWorker(ABC, Generic[Command]):
    """The half of a connector that runs in each worker, and moves the bytes."""

    def __init__(self, transfer_config: "KVTransferConfig", context: WorkerContext) -> None:
        self.context = context
        self.device, self.copier, self.tensors = context.device, context.copier, context.tensors
        self.endpoint: Endpoint | None = None
        self.invalid_blocks: set[int] = set()  # computed in this step from a load that failed
        self._jobs: dict[int, TransferJob] = {}

    def begin_step(self, metadata: ConnectorMetadata[Command]) -> None:
        self.handle_commands(metadata.commands)
        for job_id, error in metadata.jobs_to_end.items():
            if job := self._jobs.get(job_id):
                self.end(job, error)

    def start_job(self, spec: TransferSpec) -> TransferJob:
        job = self._jobs.setdefault(spec.job_id, TransferJob(spec))
        # A card may still be computing these blocks, zeroing them, or running their last owner.
        job.order_after(self.copier.record_model_event())
        return job

    def end(self, job: TransferJob, error: TransferFailure | None) -> None:
        job.end(error)

    def collect_finished(self) -> list[tuple[TransferSpec, TransferResult]]:
        """Remove and return the jobs that no longer touch their blocks."""
        finished = []
        for job in list(self._jobs.values()):
            if result := job.result():
                del self._jobs[result.job_id]
                if result.error and job.spec.waiting_request_id:
                    # They may hold a peer's NaNs, which vLLM would leave.
                    self.zero(job.spec.blocks, self.tensors)
                finished.append((job.spec, result))
        return finished

    def zero(self, blocks: Blocks, tensors: Iterable[BlockBytes]) -> None:
        """Clear blocks of these tensors, on the model's stream."""
        for tensor in tensors:
            if ids := list(blocks[tensor.group].values()):
                self.copier.zero(tensor, ids)

    def close(self) -> None:
        for job in self._jobs.values():
            job.end(CANCELLED)

    @abstractmethod
    def handle_commands(self, commands: Sequence[Command]) -> None:
        """Start the work that the scheduler asks for in this step."""

    @abstractmethod
    def before_layer(self, layer: str) -> None:
        """Wait for whatever must be loaded before `layer` runs."""

    @abstractmethod
    def after_layer(self, layer: str) -> None:
        """Start sending or saving `layer`. Its kernels are queued, and may not have run yet."""

    @abstractmethod
    def end_step(self) -> None: ...


def _groups_of(manager: "KVCacheManager") -> list[CacheGroup]:
    """Describe the KV cache groups of vLLM's manager."""

    def group(own: Any) -> CacheGroup:
        skipped = own.get_num_skipped_tokens(_FAR)
        lookback = _FAR - skipped if skipped else None
        return CacheGroup(own.block_size, lookback, isinstance(own, MambaManager))

    return [group(own) for own in manager.coordinator.single_type_managers]


class OverlayConnector(KVConnectorBase_V1, SupportsHMA):
    """vLLM's connector interface, over a `scheduler_class` and a `worker_class`."""

    metric_prefix: ClassVar[str]
    scheduler_class: ClassVar[type[ConnectorScheduler]]
    worker_class: ClassVar[type[ConnectorWorker]]
    scheduler: ConnectorScheduler
    worker: ConnectorWorker
    model_identity: str | None = None  # on the first worker

    def __init__(self, vllm_config: "VllmConfig", role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._half: ConnectorScheduler | ConnectorWorker | None = None
        self._results: list[TransferResult] = []
        self._draft: DraftCache | None = None
        self._cached_layers: set[str] = set()  # any other reads an earlier layer's cache

    def shutdown(self) -> None:
        if self._half:
            self._half.close()
            self._half = None

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, LayerCache]) -> None:
        if self._half:  # after sleep
            self.worker.copier.use(kv_caches)
            return
        config, device, ranks = self._vllm_config, current_device(), get_tp_group()
        groups, rank = self._kv_cache_config.kv_cache_groups, ranks.rank_in_group
        tensors = describe_shard(config, groups, kv_caches, device, rank)
        index = get_pp_group().rank_in_group * ranks.world_size + rank
        self.model_identity = None if index else identify_model(config)
        layers = config.compilation_config.static_forward_context
        drafting = frozenset(name for name in kv_caches if layers[name].is_draft_layer)
        if drafting and not index:
            self._draft = DraftCache(identify_draft(config), sorted(drafting))
        copier = BlockCopier(device, kv_caches)
        self.start_worker(WorkerContext(device, copier, tensors, index, drafting))

    def unregister_kv_caches(self) -> None:
        self.worker.copier.use({})

    def start_worker(self, context: WorkerContext) -> None:
        self._cached_layers = {tensor.layer for tensor in context.tensors}
        self._half = self.worker = self.worker_class(self._vllm_config.kv_transfer_config, context)

    def get_handshake_metadata(self) -> HandshakeMetadata:
        return HandshakeMetadata(
            self.worker.tensors, self.model_identity, self.worker.endpoint, self._draft
        )

    def bind_connector_metadata(self, connector_metadata: ConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self.worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """No-op: loads start in `bind_connector_metadata`, as this may follow the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        if layer_name in self._cached_layers:
            self.worker.before_layer(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        # A draft's layer may run several times in a step, so its blocks move after the step.
        if layer_name in self._cached_layers and layer_name not in self.worker.context.draft_layers:
            self.worker.after_layer(layer_name)

    def wait_for_save(self) -> None:
        """End the step without waiting for saves, whose blocks the scheduler keeps pinned."""
        self.worker.end_step()

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults()
        for spec, result in self.worker.collect_finished():
            self._results.append(result)
            if spec.waiting_request_id:
                results.finished_recving.add(spec.waiting_request_id)
                if result.error:
                    results.failed_recving.add(spec.waiting_request_id)
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        invalid, self.worker.invalid_blocks = self.worker.invalid_blocks, set()
        return invalid

    def build_connector_worker_meta(self) -> WorkerMetadata | None:
        results, self._results = self._results, []
        return WorkerMetadata(results) if results else None

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], HandshakeMetadata]
    ) -> None:
        workers = [metadata[ranks] for ranks in sorted(metadata)]
        if self._half:
            self.scheduler.wake_up(str(workers[0].model))
            return
        self.scheduler = self.scheduler_class(self._vllm_config, self._kv_cache_manager, workers)
        self._half = self.scheduler

    def on_new_request(self, request: "Request") -> None:
        self.scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: "Request", num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if request.request_id in self.scheduler.failures:
            return None, False
        return self.scheduler.get_num_new_matched_tokens(request, num_computed_tokens)

    def get_loaded_kv_cache_group_ids(self, request: "Request") -> tuple[int, ...]:
        return tuple(range(len(self.scheduler.groups)))

    def update_state_after_alloc(
        self, request: "Request", blocks: Any, num_external_tokens: int
    ) -> None:
        self.scheduler.allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: "SchedulerOutput") -> ConnectorMetadata:
        return self.scheduler.build_connector_meta(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if results := connector_output.kv_connector_worker_meta:
            self.scheduler.pinned_blocks.add_results(results.items)

    def request_finished_all_groups(
        self, request: "Request", block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self.scheduler.finish(request)
        self.scheduler.failures.pop(request.request_id, None)
        return False, params

    def has_pending_push_work(self) -> bool:
        """Keep an idle engine stepping, as commands and results travel only with steps."""
        return len(self.scheduler.pinned_blocks) > 0

    def get_kv_connector_stats(self) -> TransferStats | None:
        if not isinstance(self._half, ConnectorScheduler):
            return None
        stats = self._half.pinned_blocks.take_stats()
        return None if stats.is_empty() else stats

    # In the front end.

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: "KVTransferConfig") -> bool:
        """Return True: no key or message of ours holds one of vLLM's block hashes."""
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TransferStats:
        return TransferStats(dict(data or {}))

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: "VllmConfig",
        metric_types: dict[type, type],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> TransferMetrics:
        return TransferMetrics(
            cls.metric_prefix, vllm_config, metric_types, labelnames, per_engine_labelvalues
        )


def connector_schedulers(connector: Any) -> list[ConnectorScheduler]:
    """Return the scheduler half of one of our connectors, or those of a MultiConnector."""
    return [each.scheduler for each in getattr(connector, "sub_connectors", [connector])]


def until_next_checkpoint(connector: Any, start: int, tokens: int) -> int:
    """Shorten a prefill chunk from `start`, so that it ends where a state must be saved."""
    intervals = (each.state_interval for each in connector_schedulers(connector))
    return min([tokens, *(every - start % every for every in intervals if every)])
