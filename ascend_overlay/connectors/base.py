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

from ascend_overlay.connectors.cache_groups import Group
from ascend_overlay.connectors.errors import CALLED_OFF
from ascend_overlay.connectors.hashing import identify_model
from ascend_overlay.connectors.jobs import Ledger, Loan, Receipt, Terms
from ascend_overlay.connectors.metrics import TransferMetrics, TransferStats
from ascend_overlay.connectors.shard import describe_shard
from ascend_overlay.devices.interface import Device
from ascend_overlay.devices.selection import current_device
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import BlockCopier

# In each step, for answers that usually come at once. Waiting a whole step would cost more.
_PATIENCE_SECONDS = 0.005
_FAR = 2**40  # tokens, beyond any window


@dataclass
class Introduction(KVConnectorHandshakeMetadata):
    """From each worker to its scheduler, at start-up."""

    tensors: list[BlockBytes]
    model: str | None = None  # only the first worker reads the files
    endpoint: Any = None


@dataclass
class Orders(KVConnectorMetadata):
    """From the scheduler to every worker, with each step."""

    items: list[Any] = field(default_factory=list)
    ends: dict[int, str | None] = field(default_factory=dict)  # loans, each with its error


@dataclass
class Receipts(KVConnectorWorkerMetadata):
    items: list[Receipt]

    def aggregate(self, other: "Receipts") -> "Receipts":
        return Receipts(self.items + other.items)


class SchedulerSide(ABC):
    def __init__(self, config: Any, manager: Any, workers: list[Introduction]) -> None:
        self.manager, self.groups = manager, _groups_of(manager)
        self.model, self.dtype = str(workers[0].model), str(config.model_config.dtype)
        self.ledger = Ledger(manager.block_pool, len(workers))
        self.orders = Orders()
        self.failures: dict[str, str] = {}  # by request, for its client
        self.state_interval: int | None = None  # prefill steps must end on its multiples
        self._patience = _PATIENCE_SECONDS

    def take_orders(self, step: Any) -> Orders:
        self.plan(step)
        orders, self.orders, self._patience = self.orders, Orders(), _PATIENCE_SECONDS
        return orders

    def has_come(self, answer: threading.Event) -> bool:
        began = time.monotonic()
        answer.wait(max(self._patience, 0))
        self._patience -= time.monotonic() - began
        return answer.is_set()

    def tables(self, request: Any) -> tuple[list[int], ...]:
        return self.manager.get_block_ids(request.request_id)

    @abstractmethod
    def add(self, request: Any) -> None: ...

    @abstractmethod
    def offer(self, request: Any, cached: int) -> tuple[int | None, bool]:
        """How many more tokens it can load, or None to be asked again; and if in the background."""

    @abstractmethod
    def allocated(self, request: Any, to_load: int) -> None: ...

    @abstractmethod
    def plan(self, step: Any) -> None:
        """Adds to the orders, once vLLM's SchedulerOutput is known."""

    @abstractmethod
    def finish(self, request: Any) -> dict[str, Any] | None:
        """Its kv_transfer_params."""

    @abstractmethod
    def close(self) -> None: ...


class WorkerSide(ABC):
    def __init__(
        self, device: Device, mover: BlockCopier, tensors: list[BlockBytes], index: int
    ) -> None:
        """`index` is the worker's place among all, by stage and then by rank."""
        self.device, self.mover, self.tensors, self.index = device, mover, tensors, index
        self.endpoint: Any = None
        self.invalid_blocks: set[int] = set()  # computed in this step from what did not arrive
        self._loans: dict[int, Loan] = {}

    def begin_step(self, orders: Orders) -> None:
        self.obey(orders.items)
        for number, error in orders.ends.items():
            if loan := self._loans.get(number):
                self.end(loan, error)

    def borrow(self, terms: Terms) -> Loan:
        return self._loans.setdefault(terms.number, Loan(terms))

    def end(self, loan: Loan, error: str | None) -> None:
        loan.end(error)

    def give_back(self) -> list[tuple[Terms, Receipt]]:
        receipts = [r for loan in self._loans.values() if (r := loan.receipt())]
        returned = [(self._loans.pop(receipt.number).terms, receipt) for receipt in receipts]
        for terms, receipt in returned:
            # They may hold a peer's NaNs, and vLLM zeroes none that it expects to be loaded.
            for tensor in self.tensors if terms.waiting and receipt.error else ():
                if ids := list(terms.blocks[tensor.group].values()):
                    self.mover.zero(tensor, ids)
        return returned

    def close(self) -> None:
        for loan in self._loans.values():
            loan.end(CALLED_OFF)

    @abstractmethod
    def obey(self, items: list[Any]) -> None: ...

    @abstractmethod
    def before_layer(self, layer: str) -> None: ...

    @abstractmethod
    def after_layer(self, layer: str) -> None:
        """The layer's kernels are queued, and may not have run yet."""

    @abstractmethod
    def end_step(self) -> None: ...


def _groups_of(manager: Any) -> list[Group]:
    """From vLLM's KVCacheManager."""

    def group(own: Any) -> Group:
        skipped = own.get_num_skipped_tokens(_FAR)
        reach = _FAR - skipped if skipped else None
        return Group(own.block_size, reach, isinstance(own, MambaManager))

    return [group(own) for own in manager.coordinator.single_type_managers]


class OverlayConnector(KVConnectorBase_V1, SupportsHMA):
    metric_prefix: ClassVar[str]
    scheduler: SchedulerSide
    worker: WorkerSide

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._side: SchedulerSide | WorkerSide | None = None
        self._receipts: list[Receipt] = []

    @abstractmethod
    def make_scheduler_side(self, config: Any, *args: Any) -> SchedulerSide: ...

    @abstractmethod
    def make_worker_side(self, config: Any, *args: Any) -> WorkerSide: ...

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
        mover = BlockCopier(device, kv_caches)
        self._side = self.worker = self.make_worker_side(config, device, mover, tensors, index)

    def get_handshake_metadata(self) -> Introduction:
        return Introduction(self.worker.tensors, self._model, self.worker.endpoint)

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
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
        for terms, receipt in self.worker.give_back():
            self._receipts.append(receipt)
            if terms.waiting:
                results.finished_recving.add(terms.waiting)
                if receipt.error:
                    results.failed_recving.add(terms.waiting)
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        invalid, self.worker.invalid_blocks = self.worker.invalid_blocks, set()
        return invalid

    def build_connector_worker_meta(self) -> Receipts | None:
        receipts, self._receipts = self._receipts, []
        return Receipts(receipts) if receipts else None

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[tuple[int, int], Introduction]
    ) -> None:
        workers = [metadata[ranks] for ranks in sorted(metadata)]
        side = self.make_scheduler_side(self._vllm_config, self._kv_cache_manager, workers)
        self._side = self.scheduler = side

    def on_new_request(self, request: Any) -> None:
        self.scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        if request.request_id in self.scheduler.failures:
            return None, False
        return self.scheduler.offer(request, num_computed_tokens)

    def get_loaded_kv_cache_group_ids(self, request: Any) -> tuple[int, ...]:
        return tuple(range(len(self.scheduler.groups)))

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler.allocated(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self.scheduler.take_orders(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if receipts := connector_output.kv_connector_worker_meta:
            self.scheduler.ledger.take(receipts.items)

    def request_finished_all_groups(
        self, request: Any, block_ids: Any
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self.scheduler.finish(request)
        self.scheduler.failures.pop(request.request_id, None)
        return False, params

    def has_pending_push_work(self) -> bool:
        """Keeps an idle engine stepping, as orders and receipts travel only with steps."""
        return len(self.scheduler.ledger) > 0

    def get_kv_connector_stats(self) -> TransferStats | None:
        if not isinstance(self._side, SchedulerSide):
            return None
        stats = self._side.ledger.take_stats()
        return None if stats.is_empty() else stats

    # In the front end.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> TransferStats:
        return TransferStats(dict(data or {}))

    @classmethod
    def build_prom_metrics(cls, *args: Any) -> TransferMetrics:
        return TransferMetrics(cls.metric_prefix, *args)


def scheduler_sides(connector: Any) -> list[SchedulerSide]:
    """Of one of our connectors, or of a MultiConnector."""
    return [each.scheduler for each in getattr(connector, "sub_connectors", [connector])]


def until_next_checkpoint(connector: Any, start: int, tokens: int) -> int:
    intervals = (side.state_interval for side in scheduler_sides(connector))
    return min([tokens, *(every - start % every for every in intervals if every)])
