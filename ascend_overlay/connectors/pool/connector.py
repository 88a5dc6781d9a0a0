"""The connector that loads and saves prefixes in a pool, which is a Mooncake Store."""

from typing import TYPE_CHECKING, Any

from ascend_overlay.connectors.base import OverlayConnector
from ascend_overlay.connectors.pool.scheduler import PoolScheduler
from ascend_overlay.connectors.pool.worker import PoolWorker

if TYPE_CHECKING:
    from vllm.v1.request import Request


class AscendStoreConnector(OverlayConnector):
    metric_prefix = "vllm:ascend_kv_pool"
    scheduler_class = PoolScheduler
    worker_class = PoolWorker

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def may_load_async(self, request: "Request") -> bool:
        return isinstance(self.scheduler, PoolScheduler) and self.scheduler.loads_async

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return True  # every mode waits for its loads in the layers' hooks
