"""Passes vLLM's calls to a connector's scheduler side or worker side."""

import threading
import time
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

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

from ascend_overlay.connectors.cache_groups import CacheGroup
from ascend_overlay.connectors.errors import CANCELLED
from ascend_overlay.connectors.hashing import identify_model
from ascend_overlay.connectors.jobs import (
    PinnedBlockTracker,
    TransferJob,
    TransferResult,
    TransferSpec,
)
from ascend_overlay.connectors.metrics import TransferMetrics, TransferStats
from ascend_overlay.connectors.shard import describe_shard
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.selection import current_device
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import BlockCopier

# In each step, for answers that usually come at once. Waiting a whole step would cost more.
_WAIT_BUDGET_SECONDS = 0.005
_FAR = 2**40  # tokens, beyond any window


@dataclass
class HandshakeMetadata(KVConnectorHandshakeMetadata):
    """From each worker to its scheduler, at start-up."""

    tensors: list[BlockBytes]
    model: str | None = None  # only the first worker reads the files
    endpoint: Any = None


@dataclass
class ConnectorMetadata(KVConnectorMetadata):
    """From the scheduler to every worker, with each step."""

    commands: list[Any] = field(default_factory=list)
    jobs_to_end: dict[int, str | None] = field(default_factory=dict)  # loans, each with its error


@dataclass
class WorkerMetadata(KVConnectorWorkerMetadata):
    items: list[TransferResult]

    def aggregate(self, other: "Receipts") -> "Receipts":
        return WorkerMetadata(self.items + other.items)


class ConnectorScheduler(ABC):
    def __init__(self, config: Any, manager: Any, workers: list[HandshakeMetadata]) -> None:
        self.manager, self.groups = manager, _groups_of(manager)
        self.model, self.dtype = str(workers[0].model), str(config.model_config.dtype)
        self.pinned_blocks = PinnedBlockTracker(manager.block_pool, len(workers))
        self.metadata = ConnectorMetadata()
        self.failures: dict[str, str] = {}  # by request, for its client
        self.state_interval: int | None = None  # prefill steps must end on its multiples
        self._wait_budget = _WAIT_BUDGET_SECONDS

    def build_connector_meta(self, step: Any) -> ConnectorMetadata:
        self.plan_step(step)
        metadata, self.metadata, self._wait_budget = (
            self.metadata,
            ConnectorMetadata(),
            _WAIT_BUDGET_SECONDS,
        )
        return metadata

    def wait_briefly(self, answer: threading.Event) -> bool:
        began = time.monotonic()
        answer.wait(max(self._wait_budget, 0))
        self._wait_budget -= time.monotonic() - began
        return answer.is_set()

    def tables(self, request: Any) -> tuple[list[int], ...]:
        return self.manager.get_block_ids(request.request_id)

    @abstractmethod
    def add(self, request: Any) -> None: ...

    @abstractmethod
    def get_num_new_matched_tokens(self, request: Any, cached: int) -> tuple[int | None, bool]:
        """How many more tokens it can load, or None to be asked again; and if in the background."""

    @abstractmethod
    def allocated(self, request: Any, to_load: int) -> None: ...

    @abstractmethod
    def plan_step(self, step: Any) -> None:
        """Adds to the orders, once vLLM's SchedulerOutput is known."""

    @abstractmethod
    def finish(self, request: Any) -> dict[str, Any] | None:
        """Its kv_transfer_params."""

    @abstractmethod
    def close(self) -> None: ...


class ConnectorWorker(ABC):
    def __init__(
        self, device: Device, copier: BlockCopier, tensors: list[BlockBytes], index: int
    ) -> None:
        """`index` is the worker's place among all, by stage and then by rank."""
        self.device, self.copier, self.tensors, self.index = device, copier, tensors, index
        self.endpoint: Any = None
        self.invalid_blocks: set[int] = set()  # computed in this step from what did not arrive
        self._jobs: dict[int, TransferJob] = {}

    def begin_step(self, metadata: ConnectorMetadata) -> None:
        self.handle_commands(metadata.commands)
        for job_id, error in metadata.jobs_to_end.items():
            if job := self._jobs.get(job_id):
                self.end(job, error)

    def start_job(self, spec: TransferSpec) -> TransferJob:
        return self._jobs.setdefault(spec.job_id, TransferJob(spec))

    def end(self, job: TransferJob, error: str | None) -> None:
        job.end(error)

    def collect_finished(self) -> list[tuple[TransferSpec, TransferResult]]:
        results = [r for job in self._jobs.values() if (r := job.result())]
        returned = [(self._jobs.pop(result.job_id).spec, result) for result in results]
        for spec, result in returned:
            # They may hold a peer's NaNs, and vLLM zeroes none that it expects to be loaded.
            for tensor in self.tensors if spec.waiting_request_id and result.error else ():
                if ids := list(spec.blocks[tensor.group].values()):
                    self.copier.zero(tensor, ids)
        return returned

    def close(self) -> None:
        for job in self._jobs.values():
            job.end(CANCELLED)

    @abstractmethod
    def handle_commands(self, items: list[Any]) -> None: ...

    @abstractmethod
    def before_layer(self, layer: str) -> None: ...

    @abstractmethod
    def after_layer(self, layer: str) -> None:
        """The layer's kernels are queued, and may not have run yet."""

    @abstractmethod
    def end_step(self) -> None: ...


def _groups_of(manager: Any) -> list[CacheGroup]:
    """From vLLM's KVCacheManager."""

    def group(own: Any) -> CacheGroup:
        skipped = own.get_num_skipped_tokens(_FAR)
        window = _FAR - skipped if skipped else None
        return CacheGroup(own.block_size, window, isinstance(own, MambaManager))

    return [group(own) for own in manager.coordinator.single_type_managers]


class OverlayConnector(KVConnectorBase_V1, SupportsHMA):
    metric_prefix: ClassVar[str]
    scheduler: ConnectorScheduler
    worker: ConnectorWorker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._side: ConnectorScheduler | ConnectorWorker | None = None
        self._results: list[TransferResult] = []

    @abstractmethod
    def make_scheduler(self, config: Any, *args: Any) -> ConnectorScheduler: ...

    @abstractmethod
    def make_worker(self, config: Any, *args: Any) -> ConnectorWorker: ...

    def shutdown(self) -> None:
        side, self._side = self._side, None
        if side:
            side.close()

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, device, ranks = self._vllm_config, current_device(), get_tp_group()
        groups, rank = self._kv_cache_config.kv_cache_groups, ranks.rank_in_group
        tensors = describe_shard(config, groups, kv_caches, device, rank)
        index = get_pp_group().rank_in_group * ranks.world_size + rank
        self._model = None if index else identify_model(config)
        copier = BlockCopier(device, kv_caches)
        self._side = self.worker = self.make_worker(config, device, copier, tensors, index)

    def get_handshake_metadata(self) -> HandshakeMetadata:
        return HandshakeMetadata(self.worker.tensors, self._model, self.worker.endpoint)

    def bind_connector_metadata(self, connector_metadata: ConnectorMetadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        self.worker.begin_step(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """Loads began with the step: vLLM may call this only after the forward pass."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        self.worker.before_layer(layer_name)

    def save_kv_layer(
        self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any
    ) -> None:
        self.worker.after_layer(layer_name)

    def wait_for_save(self) -> None:
        """Nothing is waited for, as the scheduler keeps lent blocks from being reused."""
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
        side = self.make_scheduler(self._vllm_config, self._kv_cache_manager, workers)
        self._side = self.scheduler = side

    def on_new_request(self, request: Any) -> None:
        self.scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if request.request_id in self.scheduler.failures:
            return None, False
        return self.scheduler.get_num_new_matched_tokens(request, num_computed_tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(range(len(self.scheduler.groups)))

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler.allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> ConnectorMetadata:
        return self.scheduler.build_connector_meta(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if results := connector_output.kv_connector_worker_meta:
            self.scheduler.pinned_blocks.add_results(results.items)

    def request_finished_all_groups(
        self, request: Any, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self.scheduler.finish(request)
        self.scheduler.failures.pop(request.request_id, None)
        return False, params

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping, as orders and receipts travel only with steps."""
        return len(self.scheduler.pinned_blocks) > 0

    def get_kv_connector_stats(self) -> TransferStats | None:
        if not isinstance(self._side, ConnectorScheduler):
            return None
        stats = self._side.pinned_blocks.take_stats()
        return None if stats.is_empty() else stats

    # In the front end.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TransferStats:
        return TransferStats(dict(data or {}))

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> TransferMetrics:
        return TransferMetrics(cls.metric_prefix, *args)


def connector_schedulers(connector: Any) -> list[ConnectorScheduler]:
    """Of one of our connectors, or of a MultiConnector."""
    return [each.scheduler for each in getattr(connector, "sub_connectors", [connector])]


def until_next_checkpoint(connector: Any, start: int, tokens: int) -> int:
    intervals = (side.state_interval for side in connector_schedulers(connector))
    return min([tokens, *(every - start % every for every in intervals if every)])
