"""Answers transfer requests, on the workers of the engine that has issued a lease."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext

from cachetools import FIFOCache

from ascend_overlay.connectors.disagg.payload import BlockPayload, Payload, ProbePayload
from ascend_overlay.connectors.errors import CANCELLED, TransferError, TransferFailure
from ascend_overlay.connectors.jobs import TransferJob
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.channel import TransferChannel
from ascend_overlay.connectors.transport.messages import (
    ChannelKind,
    Done,
    Message,
    Moved,
    Staged,
    TransferRequest,
)
from ascend_overlay.connectors.transport.rpc import Connection, Listener
from ascend_overlay.devices.interface import Device
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import BlockCopier

_MAX_WAIT_SECONDS = 600


class TransferServer:
    """Lets the claimants of a lease read or write its blocks, through staging slots."""

    def __init__(
        self,
        host: str,
        device: Device,
        copier: BlockCopier,
        tensors: Mapping[str, BlockBytes],
        channels: Mapping[ChannelKind, TransferChannel],
        is_pushed: bool,
    ) -> None:
        self._device, self._copier, self._tensors = device, copier, tensors
        self._channels, self._is_pushed = channels, is_pushed
        self._changed = threading.Condition()
        self._open: dict[str, TransferJob] = {}
        self._finished: FIFOCache[str, TransferFailure] = FIFOCache(4096)
        self._listener = Listener(Address(host, 0), self._answer)
        self.address = self._listener.address

    def open(self, lease_id: str, job: TransferJob) -> None:
        with self._changed:
            self._open[lease_id] = job
            self._changed.notify_all()

    def forget_finished(self) -> None:
        with self._changed:
            for lease_id in [lease_id for lease_id, job in self._open.items() if job.is_finished]:
                self._finished[lease_id] = self._open.pop(lease_id).error or CANCELLED

    def close(self) -> None:
        self._listener.close()

    def _answer(self, connection: Connection, request: Message) -> Message:
        if not isinstance(request, TransferRequest) or request.channel not in self._channels:
            raise TransferError("this worker does not take that request")
        self._device.enter_thread()
        payload: Payload
        if request.pieces:
            job = self._job(request.lease_id, connection)
            payload = BlockPayload(self._copier, self._tensors, job, request.pieces)
        else:
            payload = ProbePayload(request.lease_id)
        return serve_transfer(connection, self._channels[request.channel], payload, self._is_pushed)

    def _job(self, lease_id: str, connection: Connection) -> TransferJob:
        """Wait for the job of a lease. A peer can ask before the step that tells us of it."""
        with self._changed:
            for _ in range(_MAX_WAIT_SECONDS):
                if lease_id in self._open:
                    return self._open[lease_id]
                if lease_id in self._finished or connection.is_broken:
                    break
                self._changed.wait_for(lambda: lease_id in self._open, 1)
            raise TransferError(self._finished.get(lease_id, "it keeps no blocks for the request"))


def serve_transfer(
    connection: Connection, channel: TransferChannel, payload: Payload, is_pushed: bool
) -> Done:
    """Give the peer one staging slot to read or write, while it runs `request_transfer`."""
    staging = channel.server_staging
    if payload.nbytes > staging.slot_bytes:
        raise TransferError(f"{payload.nbytes:,} bytes do not fit a slot of {staging.slot_bytes:,}")
    with staging.slot() as slot:
        if not is_pushed:
            payload.pack(slot.buffer)
        with staging.receiving(slot) if is_pushed else nullcontext():
            connection.ask(Staged(slot.address), Moved)
        if is_pushed:
            payload.unpack(slot.buffer)
    return Done()
