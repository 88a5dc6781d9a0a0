"""Takes one slot's cargo from one worker to another: the caller's part, and the peer's."""

import secrets
import threading
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from ascend_overlay.connectors.disagg.payload import ALIGNMENT, Cargo, Parcel, Pattern, padded
from ascend_overlay.connectors.errors import TransferError, describe, logger
from ascend_overlay.connectors.jobs import Loan
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.channel import IN_FLIGHT, Lane
from ascend_overlay.connectors.transport.messages import (
    Carry,
    Done,
    Endpoint,
    LaneKind,
    Moved,
    Piece,
    Staged,
)
from ascend_overlay.connectors.transport.rpc import Dialer
from ascend_overlay.devices.interface import Device
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import BlockCopier


class Route(NamedTuple):
    """All that one worker exchanges with one of the peer's."""

    peer: Endpoint
    cuts: list[tuple[str, int, int, int]]  # the tensor, our column, theirs, and the width


class _Lot(NamedTuple):
    ours: Piece
    their_column: int
    block_bytes: int


class Shipment:
    def __init__(
        self, loan: Loan, ticket: str, routes: list[Route], tensors: Mapping[str, BlockBytes]
    ) -> None:
        self.loan, self.ticket, self.routes = loan, ticket, routes
        self._lock = threading.Lock()
        self._unready: dict[str, list[tuple[int, _Lot]]] = {}
        self._ready: list[deque[_Lot]] = [deque() for _ in routes]
        self._blocks_left = 0
        for number, route in enumerate(routes):
            for name, ours, theirs, width in route.cuts:
                tensor = tensors[name]
                if positions := loan.terms.blocks[tensor.group]:  # which have no gaps
                    piece = Piece(name, next(iter(positions)), len(positions), ours, width)
                    lot = _Lot(piece, theirs, tensor.rows * width)
                    self._unready.setdefault(tensor.layer, []).append((number, lot))
                    self._blocks_left += len(positions)
        self.count_done(())

    def release(self, layer: str | None = None) -> set[int]:
        """One layer, or all that are left. Gives the routes that had nothing to carry before."""
        woken = set()
        with self._lock:
            for name in list(self._unready) if layer is None else [layer]:
                for number, lot in self._unready.pop(name, ()):
                    if not self._ready[number]:
                        woken.add(number)
                    self._ready[number].append(lot)
        return woken

    def take(self, route: int, room: int) -> tuple[list[Piece], list[Piece], bool]:
        """As many pieces as fit, in our terms and in the peer's, and whether more are ready."""
        ours, theirs, room = [], [], room // ALIGNMENT * ALIGNMENT
        with self._lock:
            ready = self._ready[route]
            while ready and (fitting := room // ready[0].block_bytes):
                lot = ready.popleft()
                piece = lot.ours._replace(blocks=min(fitting, lot.ours.blocks))
                if left := lot.ours.blocks - piece.blocks:
                    rest = piece._replace(first=piece.first + piece.blocks, blocks=left)
                    ready.appendleft(lot._replace(ours=rest))
                ours.append(piece)
                theirs.append(piece._replace(column=lot.their_column))
                room -= padded(piece.blocks * lot.block_bytes)
            return ours, theirs, bool(ready)

    def count_done(self, pieces: Iterable[Piece]) -> None:
        with self._lock:
            self._blocks_left -= sum(piece.blocks for piece in pieces)
            if not self._blocks_left:
                self.loan.end()


class Courier:
    def __init__(
        self,
        device: Device,
        mover: BlockCopier,
        tensors: Mapping[str, BlockBytes],
        lanes: Mapping[LaneKind, Lane],
        pushes: bool,
    ) -> None:
        self._mover, self._tensors, self._lanes, self._pushes = mover, tensors, lanes, pushes
        self._dialer = Dialer()
        self._threads = ThreadPoolExecutor(IN_FLIGHT, "kv-courier", device.enter_thread)
        self._trying = threading.Lock()
        self._goes_direct: dict[Address, bool] = {}

    def dispatch(self, shipment: Shipment, layer: str | None = None) -> None:
        for route in shipment.release(layer):
            self._threads.submit(self._carry_one, shipment, route)

    def close(self) -> None:
        self._dialer.close()
        self._threads.shutdown(cancel_futures=True)

    def _carry_one(self, shipment: Shipment, route: int) -> None:
        if shipment.loan.is_over:
            return
        peer, kind = shipment.routes[route].peer, None
        try:
            kind = self._choose_lane(peer)
            lane = self._lanes[kind]
            ours, theirs, more = shipment.take(route, min(peer.slot_bytes, lane.for_us.slot_bytes))
            if not ours:
                raise TransferError(f"the slots of {peer.address} are too small for one block")
            if more:
                with suppress(RuntimeError):  # closing
                    self._threads.submit(self._carry_one, shipment, route)
            parcel = Parcel(self._mover, self._tensors, shipment.loan, ours)
            request = Carry(shipment.ticket, kind, theirs)
            carry(self._dialer, lane, peer, request, parcel, self._pushes)
            shipment.count_done(ours)
        except Exception as error:
            if kind == "device" and not shipment.loan.is_over:
                self._goes_direct.pop(peer.lanes[kind], None)  # it must prove itself again
            shipment.loan.end(describe(error))

    def _choose_lane(self, peer: Endpoint) -> LaneKind:
        if "device" not in self._lanes:
            return "host"
        key = peer.lanes.get("device", peer.address)
        with self._trying:
            if (direct := self._goes_direct.get(key)) is None:
                direct = self._goes_direct[key] = self._try_direct(peer)
        return "device" if direct and not self._lanes["device"].is_spoiled else "host"

    def _try_direct(self, peer: Endpoint) -> bool:
        seed = secrets.token_hex(8)
        try:
            if "device" not in peer.lanes:
                raise TransferError("the peer does not offer it")
            request = Carry(seed, "device", [])
            carry(self._dialer, self._lanes["device"], peer, request, Pattern(seed), self._pushes)
        except Exception as error:
            logger.warning(
                "KV transfers with %s are staged through the host. The direct path failed, as %s.",
                peer.address,
                describe(error),
            )
            return False
        logger.info("KV transfers with %s go direct from device memory.", peer.address)
        return True


def carry(
    dialer: Dialer, lane: Lane, peer: Endpoint, request: Carry, cargo: Cargo, pushes: bool
) -> None:
    with lane.for_us.slot() as slot:
        if pushes:
            cargo.pack(slot.buffer)
        with dialer.connection(peer.address) as connection:
            # This also shows that the peer lives. Mooncake's first call to a frozen one would
            # stall its calls to all others for a minute.
            theirs = connection.ask(request, Staged).address
            name = lane.name_of(peer.lanes[request.lane], peer.address)
            (lane.write if pushes else lane.read)(name, theirs, slot, cargo.nbytes)
            connection.ask(Moved(), Done)
        if not pushes:
            cargo.unpack(slot.buffer)
