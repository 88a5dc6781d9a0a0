"""The pool's connector."""

from typing import Any

from ascend_overlay.connectors.base import OverlayConnector
from ascend_overlay.connectors.pool.scheduler import PoolScheduler
from ascend_overlay.connectors.pool.worker import PoolWorker


class AscendStoreConnector(OverlayConnector):
    metric_prefix = "vllm:ascend_kv_pool"

    def make_scheduler(self, config: Any, *args: Any) -> PoolScheduler:
        return PoolScheduler(config, *args)

    def make_worker(self, config: Any, *args: Any) -> PoolWorker:
        return PoolWorker(config.kv_transfer_config, *args)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def may_load_async(self, request: Any) -> bool:
        return isinstance(self.scheduler, PoolScheduler) and self.scheduler.loads_async

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return True  # every mode waits for its loads in the layers' hooks
