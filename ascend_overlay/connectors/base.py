"""Passes vLLM's calls to a connector's scheduler side or worker side."""

from abc import abstractmethod
from typing import Any, ClassVar

from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorTransferResults,
    SupportsHMA,
)

from ascend_overlay.connectors.identity import identify_model
from ascend_overlay.connectors.loan import Receipt
from ascend_overlay.connectors.metrics import TransferMetrics, TransferStats
from ascend_overlay.connectors.shard import describe_shard
from ascend_overlay.connectors.sides import (
    Introduction,
    Orders,
    Receipts,
    SchedulerSide,
    WorkerSide,
)
from ascend_overlay.devices.selection import current_device
from ascend_overlay.kv_cache.copier import BlockCopier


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
