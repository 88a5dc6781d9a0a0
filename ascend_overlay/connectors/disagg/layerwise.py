"""The layerwise connector: the prefiller pushes each layer to the decoder while it computes on."""

import secrets
from typing import TYPE_CHECKING, Any

from ascend_overlay.connectors.base import HandshakeMetadata, OverlayConnector
from ascend_overlay.connectors.clock import REAL_CLOCK, Clock
from ascend_overlay.connectors.disagg.metaserver import MetaserverClient
from ascend_overlay.connectors.disagg.scheduler import (
    DisaggScheduler,
    Transfer,
    external_id,
    has_succeeded,
)
from ascend_overlay.connectors.disagg.worker import DisaggWorker
from ascend_overlay.connectors.errors import CANCELLED, TransferFailure

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.request import Request

_IDLE_SECONDS = 0.02  # the most that this delays a new request


class PushScheduler(DisaggScheduler):
    def __init__(
        self,
        config: "VllmConfig",
        manager: "KVCacheManager",
        workers: list[HandshakeMetadata],
        clock: Clock = REAL_CLOCK,
    ) -> None:
        super().__init__(config, manager, workers, clock)
        self._max_steps_in_flight = config.max_concurrent_batches
        self._empty_steps = 0  # in a row
        # Data-parallel engines with experts step together, so a pause here would be a pause in all.
        # vLLM gives those of a dense model a size of 1.
        self._may_pause = config.parallel_config.data_parallel_size == 1
        self._metaserver = MetaserverClient(self.leases)

    def get_num_new_matched_tokens(
        self, request: "Request", cached: int
    ) -> tuple[int | None, bool]:
        transfer = self.transfers.get(request.request_id)
        if transfer is None:
            return 0, False
        if transfer.params.do_remote_prefill:
            transfer.cached = cached
            missing = transfer.tokens - cached if transfer.is_pending else 0
            return missing, missing > 0
        # After a preemption all is sent again, as what was sent may have come from a failed load.
        if transfer.jobs or self.is_claim_pending(transfer):
            return None, False
        transfer.cached = 0
        return 0, False

    def allocated(self, request: "Request", to_load: int) -> None:
        transfer = self.transfers.get(request.request_id)
        if not (transfer and transfer.params.do_remote_prefill):
            return
        transfer.is_pending = False
        if to_load:
            lease_id = secrets.token_hex(16)
            self.leases.issue(lease_id, transfer.prompt, transfer.cached)
            blocks = self.blocks(transfer, self.needed(transfer, transfer.cached))
            params = self.serve(transfer, lease_id, self.pin(transfer, blocks, self._received))
            params["request_id"] = external_id(request.request_id)
            self._metaserver.post(lease_id, str(transfer.params.metaserver), params)

    def _received(self, transfer: Transfer, error: TransferFailure | None) -> None:
        if error:
            self._metaserver.cancel(str(transfer.lease_id))
        self.fail(transfer, error)

    def plan_step(self, step: "SchedulerOutput") -> None:
        # For a whole prefill, vLLM would step an idle decoder a thousand times a second. An empty
        # step does not show that it is idle, while an earlier one's output is still to come.
        is_idle = self._empty_steps + 1 >= self._max_steps_in_flight and self._is_empty(step)
        if is_idle and self._may_pause:
            self.leases.wait_for_an_end(_IDLE_SECONDS)
        super().plan_step(step)
        self._empty_steps = self._empty_steps + 1 if self._is_empty(step) else 0
        for name in step.num_scheduled_tokens.keys() & self.transfers.keys():
            transfer = self.transfers[name]
            if transfer.params.do_remote_decode and transfer.is_pending:
                self._push(transfer, step.num_scheduled_tokens[name])

    def _is_empty(self, step: "SchedulerOutput") -> bool:
        metadata = self.metadata
        return not (step.num_scheduled_tokens or metadata.commands or metadata.jobs_to_end)

    def _push(self, transfer: Transfer, new_tokens: int) -> None:
        """Push the blocks that this step completes.

        A block that may still change is held back, so that the order of arrival does not matter.
        """
        assert transfer.claim
        before, transfer.cached = transfer.cached, transfer.request.num_computed_tokens + new_tokens
        is_last = transfer.cached >= transfer.tokens
        positions = []
        for group, needed in zip(
            self.groups, self.needed(transfer, transfer.claim.start or 0), strict=True
        ):
            stop = needed.stop if is_last else transfer.cached // group.block_size
            positions.append(range(max(needed.start, before // group.block_size), stop))
        if any(positions):
            self.start_transfer(
                transfer, self.pin(transfer, self.blocks(transfer, positions), self._pushed)
            )

    def _pushed(self, transfer: Transfer, error: TransferFailure | None) -> None:
        if error:
            self.fail(transfer, error)
            transfer.is_pending = False
            self.give_up(transfer, error)
        elif transfer.request.is_finished() and not transfer.jobs:
            self.release(transfer, None if transfer.is_pending else CANCELLED)

    def finish(self, request: "Request") -> None:
        transfer = self.transfers.pop(request.request_id, None)
        if transfer is None:
            return
        if transfer.params.do_remote_prefill:
            if transfer.lease_id:
                self.leases.end(transfer.lease_id, CANCELLED)
        elif not (transfer.is_pending and has_succeeded(request)):
            # This is no failure of the prefiller, but the decoder must learn why nothing comes.
            self.release(transfer, TransferFailure(_why_not_pushed(transfer)))
            self.give_up(transfer, None)
        elif not transfer.jobs:
            self.release(transfer, None)

    def close(self) -> None:
        self._metaserver.close()
        super().close()


def _why_not_pushed(transfer: Transfer) -> str:
    if not transfer.is_pending:
        return "the prefiller has another prompt. Give both the same tokenizer and chat template"
    return f"the prefiller's request ended with '{transfer.request.get_finished_reason()}'"


class MooncakeLayerwiseConnector(OverlayConnector):
    metric_prefix = "vllm:ascend_kv_transfer"
    scheduler_class = PushScheduler
    worker_class = DisaggWorker

    @classmethod
    def requires_piecewise_for_cudagraph(cls, extra_config: dict[str, Any]) -> bool:
        return True
