"""The pull connector: the prefiller keeps a prompt's blocks, and the decoder reads them."""

import secrets
from typing import TYPE_CHECKING, Any

from cachetools import FIFOCache

from ascend_overlay.connectors.base import HandshakeMetadata, OverlayConnector
from ascend_overlay.connectors.clock import REAL_CLOCK, Clock
from ascend_overlay.connectors.disagg.scheduler import (
    DisaggScheduler,
    Transfer,
    external_id,
    has_succeeded,
)
from ascend_overlay.connectors.disagg.worker import DisaggWorker
from ascend_overlay.connectors.errors import TransferFailure

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.request import Request


class PullScheduler(DisaggScheduler):
    def __init__(
        self,
        config: "VllmConfig",
        manager: "KVCacheManager",
        workers: list[HandshakeMetadata],
        clock: Clock = REAL_CLOCK,
    ) -> None:
        super().__init__(config, manager, workers, clock)
        self._of_samples: FIFOCache[tuple[str, str], dict[str, Any]] = FIFOCache(1024)

    def get_num_new_matched_tokens(
        self, request: "Request", cached: int
    ) -> tuple[int | None, bool]:
        transfer = self.transfers.get(request.request_id)
        if not (transfer and transfer.params.do_remote_prefill):
            return 0, False
        if self.is_claim_pending(transfer):
            return None, False
        transfer.cached = cached
        missing = transfer.tokens - cached if transfer.is_pending else 0
        return missing, missing > 0

    def allocated(self, request: "Request", to_load: int) -> None:
        transfer = self.transfers.get(request.request_id)
        if not (transfer and transfer.params.do_remote_prefill and transfer.is_pending):
            return
        if to_load:
            transfer.is_pending = False
            blocks = self.blocks(transfer, self.needed(transfer, transfer.cached))
            self.start_transfer(transfer, self.pin(transfer, blocks, self._pulled))
        else:
            self.give_up(transfer, None)

    def _pulled(self, transfer: Transfer, error: TransferFailure | None) -> None:
        self.release(transfer, error)
        self.fail(transfer, error)

    def finish(self, request: "Request") -> dict[str, Any] | None:
        transfer = self.transfers.pop(request.request_id, None)
        if transfer is None:
            return None
        if transfer.params.do_remote_prefill:
            self.give_up(transfer, None)
            return None
        return self._keep(transfer) if transfer.is_pending and has_succeeded(request) else None

    def _keep(self, transfer: Transfer) -> dict[str, Any] | None:
        """Lease out a finished prefill's blocks, and return the decoder's kv_transfer_params."""
        # The samples of one prompt share a lease, as the answer has room for only one.
        parent = external_id(transfer.request.request_id), transfer.prompt
        is_sample = transfer.request.request_id.partition("_")[0].isdigit()
        shared = self._of_samples.get(parent) if is_sample else None
        if shared and self.leases.is_open(shared["remote_request_id"]):
            return dict(shared)
        lease_id = transfer.params.transfer_id
        if lease_id is None or self.leases.is_open(lease_id):
            lease_id = secrets.token_hex(16)
        if not self.leases.issue(lease_id, transfer.prompt, 0):
            return None
        blocks = self.blocks(transfer, self.needed(transfer, 0))
        params = self.serve(transfer, lease_id, self.pin(transfer, blocks, self.fail))
        if is_sample:
            self._of_samples[parent] = dict(params)
        return params


class MooncakeConnectorV1(OverlayConnector):
    metric_prefix = "vllm:ascend_kv_transfer"
    scheduler_class = PullScheduler
    worker_class = DisaggWorker
