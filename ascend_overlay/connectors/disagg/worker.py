"""The worker half of both prefill/decode connectors."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from ascend_overlay.connectors.base import ConnectorWorker, WorkerContext
from ascend_overlay.connectors.disagg.payload import padded
from ascend_overlay.connectors.disagg.settings import PUSH, read_disagg_settings
from ascend_overlay.connectors.disagg.transfer_client import ChunkQueue, PeerRoute, TransferClient
from ascend_overlay.connectors.disagg.transfer_server import TransferServer
from ascend_overlay.connectors.errors import TransferFailure
from ascend_overlay.connectors.jobs import TransferJob, TransferSpec
from ascend_overlay.connectors.transport import mooncake
from ascend_overlay.connectors.transport.channel import IN_FLIGHT, TransferChannel
from ascend_overlay.connectors.transport.messages import ChannelKind, Endpoint
from ascend_overlay.connectors.transport.peers import own_host
from ascend_overlay.errors import OverlayError
from ascend_overlay.logger import logger

if TYPE_CHECKING:
    from vllm.config import KVTransferConfig


class ServeBlocks(NamedTuple):
    """Tells workers to let the claimants of a lease read or write these blocks."""

    spec: TransferSpec
    lease_id: str


class TransferBlocks(NamedTuple):
    """Tells workers to pull or push these blocks."""

    spec: TransferSpec
    lease_id: str
    routes: list[bytes]  # each worker's, encoded once for each peer


DisaggCommand = ServeBlocks | TransferBlocks


def issues_leases(transfer_config: "KVTransferConfig") -> bool:
    """Return whether this engine listens, as a pull prefiller and a layerwise decoder do."""
    pushes = transfer_config.kv_connector == PUSH
    return transfer_config.is_kv_consumer if pushes else transfer_config.is_kv_producer


class DisaggWorker(ConnectorWorker[DisaggCommand]):
    def __init__(self, transfer_config: "KVTransferConfig", context: WorkerContext) -> None:
        super().__init__(transfer_config, context)
        settings, host = read_disagg_settings(transfer_config), own_host()
        self._pushes = transfer_config.kv_connector == PUSH
        self._by_name = {tensor.name: tensor for tensor in self.tensors}
        largest = max((tensor.nbytes for tensor in self.tensors), default=0)
        slot_bytes = padded(max(settings.staging_size // (2 * IN_FLIGHT), largest))
        transport = host, settings.protocol, settings.device_name
        channels: dict[ChannelKind, TransferChannel] = {
            "host": TransferChannel(*transport, slot_bytes, pin=self.copier.allocate_pinned)
        }
        if settings.use_ascend_direct and self._can_go_direct():
            try:
                channels["device"] = TransferChannel(
                    host, "ascend", "", slot_bytes, self.device.torch_device
                )
            except OverlayError as error:
                logger.warning("KV transfers are staged through the host. %s", error)
        shared = self.device, self.copier, self._by_name, channels, self._pushes
        self._client = TransferClient(*shared)
        self._server = TransferServer(host, *shared) if issues_leases(transfer_config) else None
        if self._server:
            addresses = {kind: channel.address for kind, channel in channels.items()}
            self.endpoint = Endpoint(self._server.address, addresses, slot_bytes)
        self._in_this_step: list[ChunkQueue] = []

    def _can_go_direct(self) -> bool:
        """Return whether the direct path exists here. If not, the front end has warned."""
        return self.device.torch_type == "npu" and mooncake.has_ascend_transport()

    def handle_commands(self, commands: Sequence[DisaggCommand]) -> None:
        for command in commands:
            if command.spec.waiting_request_id:  # a prefiller with no such draft sends none
                drafts = (x for x in self.tensors if x.layer in self.context.draft_layers)
                self.zero(command.spec.blocks, drafts)
            job = self.start_job(command.spec)
            if isinstance(command, TransferBlocks):
                routes = _decode_routes(command.routes[self.context.worker_index])
                chunks = ChunkQueue(job, command.lease_id, routes, self._by_name)
                if self._pushes:
                    self._in_this_step.append(chunks)
                else:
                    self._client.dispatch(chunks)
            elif self._server:
                self._server.open(command.lease_id, job)

    def end(self, job: TransferJob, error: TransferFailure | None) -> None:
        """End a job, checking a prefiller's claim that it has pushed every byte of the target's."""
        if error is None and job.spec.waiting_request_id:
            blocks, drafts = job.spec.blocks, self.context.draft_layers
            wanted = [each for each in self.tensors if each.layer not in drafts]
            arrived = sum(job.copied[layer] for layer in {each.layer for each in wanted})
            if arrived < sum(len(blocks[each.group]) * each.nbytes for each in wanted):
                error = TransferFailure("the prefiller sent only a part of the blocks")
        job.end(error)

    def before_layer(self, layer: str) -> None:
        """No-op: a decoder runs a request only when all of its blocks have arrived."""

    def after_layer(self, layer: str) -> None:
        event = self.copier.record_model_event() if self._in_this_step else None
        for chunks in self._in_this_step:
            chunks.job.order_after(event, [layer])
            self._client.dispatch(chunks, layer)

    def end_step(self) -> None:
        while self._in_this_step:
            chunks = self._in_this_step.pop()
            chunks.job.order_after(self.copier.record_model_event())
            self._client.dispatch(chunks)
        if self._server:
            self._server.forget_finished()

    def close(self) -> None:
        super().close()
        self._client.close()
        if self._server:
            self._server.close()


@lru_cache(256)
def _decode_routes(encoded: bytes) -> list[PeerRoute]:
    return msgspec.msgpack.decode(encoded, type=list[PeerRoute])
