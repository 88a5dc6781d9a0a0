"""Pulls or pushes blocks, on the workers of the engine that has claimed a lease."""

import secrets
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from ascend_overlay.connectors.disagg.payload import (
    ALIGNMENT,
    BlockPayload,
    Payload,
    ProbePayload,
    padded,
)
from ascend_overlay.connectors.disagg.reshard import ByteRange
from ascend_overlay.connectors.errors import TransferError, failure_of
from ascend_overlay.connectors.jobs import TransferJob
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.channel import (
    IN_FLIGHT,
    EarlyFailureError,
    TransferChannel,
)
from ascend_overlay.connectors.transport.messages import (
    ChannelKind,
    Chunk,
    Done,
    Endpoint,
    Moved,
    Staged,
    TransferRequest,
)
from ascend_overlay.connectors.transport.rpc import ConnectionPool
from ascend_overlay.devices.interface import Device
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import BlockCopier
from ascend_overlay.logger import logger

# Once all its TCP connections to a peer have broken, Mooncake fails the next transfer untried, and
# only then connects again. So an attempt that meets the last break needs two more.
_RETRIES = 2


class PeerRoute(NamedTuple):
    """All that one worker exchanges with one of the peer's workers."""

    peer: Endpoint
    byte_ranges: list[ByteRange]


class _PendingChunk(NamedTuple):
    ours: Chunk
    their_column: int
    block_bytes: int


class ChunkQueue:
    """Splits a job's bytes into chunks that fit a staging slot, as its layers become ready."""

    def __init__(
        self,
        job: TransferJob,
        lease_id: str,
        routes: list[PeerRoute],
        tensors: Mapping[str, BlockBytes],
    ) -> None:
        self.job, self.lease_id, self.routes = job, lease_id, routes
        self._lock = threading.Lock()
        self._unready: dict[str, list[tuple[int, _PendingChunk]]] = {}
        self._ready: list[deque[_PendingChunk]] = [deque() for _ in routes]
        self._blocks_left = 0
        for number, route in enumerate(routes):
            for byte_range in route.byte_ranges:
                tensor, width = tensors[byte_range.tensor], byte_range.width
                if positions := job.spec.blocks[tensor.group]:  # which have no gaps
                    piece = Chunk(
                        tensor.name, min(positions), len(positions), byte_range.ours, width
                    )
                    pending = _PendingChunk(piece, byte_range.theirs, tensor.rows * width)
                    self._unready.setdefault(tensor.layer, []).append((number, pending))
                    self._blocks_left += len(positions)
        self.count_done(())

    def release(self, layer: str | None = None) -> set[int]:
        """Mark one layer as ready, or all, and return the routes that were idle until now."""
        woken = set()
        with self._lock:
            for name in list(self._unready) if layer is None else [layer]:
                for number, pending in self._unready.pop(name, ()):
                    if not self._ready[number]:
                        woken.add(number)
                    self._ready[number].append(pending)
        return woken

    def take(self, route: int, room: int) -> tuple[list[Chunk], list[Chunk], bool]:
        """Return chunks up to `room` bytes, in our layout and the peer's, and if more wait."""
        ours, theirs, room = [], [], room // ALIGNMENT * ALIGNMENT
        with self._lock:
            ready = self._ready[route]
            while ready and (fitting := room // ready[0].block_bytes):
                pending = ready.popleft()
                piece = pending.ours._replace(blocks=min(fitting, pending.ours.blocks))
                if left := pending.ours.blocks - piece.blocks:
                    rest = piece._replace(first=piece.first + piece.blocks, blocks=left)
                    ready.appendleft(pending._replace(ours=rest))
                ours.append(piece)
                theirs.append(piece._replace(column=pending.their_column))
                room -= padded(piece.blocks * pending.block_bytes)
            return ours, theirs, bool(ready)

    def count_done(self, pieces: Iterable[Chunk]) -> None:
        """Record that `pieces` have arrived, and end the job after the last."""
        with self._lock:
            self._blocks_left -= sum(piece.blocks for piece in pieces)
            if not self._blocks_left:
                self.job.end()


class TransferClient:
    """Moves queued chunks in a pool of threads."""

    def __init__(
        self,
        device: Device,
        copier: BlockCopier,
        tensors: Mapping[str, BlockBytes],
        channels: Mapping[ChannelKind, TransferChannel],
        pushes: bool,
    ) -> None:
        self._copier, self._tensors, self._channels, self._pushes = (
            copier,
            tensors,
            channels,
            pushes,
        )
        self._connections = ConnectionPool()
        self._threads = ThreadPoolExecutor(IN_FLIGHT, "kv-transfer", device.enter_thread)
        self._trying = threading.Lock()
        self._goes_direct: dict[Address, bool] = {}

    def dispatch(self, chunks: ChunkQueue, layer: str | None = None) -> None:
        """Start moving one layer's chunks, or all that are left."""
        for route in chunks.release(layer):
            self._threads.submit(self._transfer_slot, chunks, route)

    def close(self) -> None:
        self._connections.close()
        self._threads.shutdown(cancel_futures=True)

    def _transfer_slot(self, chunks: ChunkQueue, route: int) -> None:
        if chunks.job.is_finished:
            return
        peer, kind = chunks.routes[route].peer, None
        try:
            kind = self._choose_channel(peer)
            channel = self._channels[kind]
            ours, theirs, more = chunks.take(
                route, min(peer.slot_bytes, channel.client_staging.slot_bytes)
            )
            if not ours:
                raise TransferError(f"the slots of {peer.address} are too small for one block")
            if more:
                with suppress(RuntimeError):  # closing
                    self._threads.submit(self._transfer_slot, chunks, route)
            payload = BlockPayload(self._copier, self._tensors, chunks.job, ours)
            request = TransferRequest(chunks.lease_id, kind, theirs)
            request_transfer(self._connections, channel, peer, request, payload, self._pushes)
            chunks.count_done(ours)
        except Exception as error:
            if kind == "device" and not chunks.job.is_finished:
                self._goes_direct.pop(peer.channels[kind], None)  # so that it is probed again
            chunks.job.end(failure_of(error))

    def _choose_channel(self, peer: Endpoint) -> ChannelKind:
        if "device" not in self._channels:
            return "host"
        key = peer.channels.get("device", peer.address)
        with self._trying:
            if (direct := self._goes_direct.get(key)) is None:
                direct = self._goes_direct[key] = self._try_direct(peer)
        return "device" if direct and not self._channels["device"].is_unusable else "host"

    def _try_direct(self, peer: Endpoint) -> bool:
        seed = secrets.token_hex(8)
        try:
            if "device" not in peer.channels:
                raise TransferError("the peer does not offer it")
            request = TransferRequest(seed, "device", [])
            request_transfer(
                self._connections,
                self._channels["device"],
                peer,
                request,
                ProbePayload(seed),
                self._pushes,
            )
        except Exception as error:
            logger.warning(
                "KV transfers with %s are staged through the host. The direct path failed, as %s.",
                peer.address,
                failure_of(error),
            )
            return False
        logger.info("KV transfers with %s go direct from device memory.", peer.address)
        return True


def request_transfer(
    connections: ConnectionPool,
    channel: TransferChannel,
    peer: Endpoint,
    request: TransferRequest,
    payload: Payload,
    pushes: bool,
) -> None:
    """Move one slot to or from a peer's worker, which runs `serve_transfer`."""
    # A failure on the direct path makes the receiver's slots unusable.
    for _ in range(_RETRIES if request.channel == "host" else 0):
        # The whole exchange is repeated, as bytes of an attempt may yet reach that attempt's slot.
        try:
            return _attempt_transfer(connections, channel, peer, request, payload, pushes)
        except EarlyFailureError as error:
            logger.warning("%s. The transfer is tried again.", error)
    return _attempt_transfer(connections, channel, peer, request, payload, pushes)


def _attempt_transfer(
    connections: ConnectionPool,
    channel: TransferChannel,
    peer: Endpoint,
    request: TransferRequest,
    payload: Payload,
    pushes: bool,
) -> None:
    with channel.client_staging.slot() as slot:
        if pushes:
            payload.pack(slot.buffer)
        with connections.connection(peer.address) as connection:
            # This also shows that the peer lives. Mooncake's first call to a frozen one would
            # stall its calls to all others for a minute.
            theirs = connection.ask(request, Staged).address
            name = channel.name_of(peer.channels[request.channel], peer.address)
            (channel.write if pushes else channel.read)(name, theirs, slot, payload.nbytes)
            connection.ask(Moved(), Done)
        if not pushes:
            payload.unpack(slot.buffer)
