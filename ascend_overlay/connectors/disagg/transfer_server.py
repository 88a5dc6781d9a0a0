"""Takes one slot's cargo from one worker to another: the caller's part, and the peer's."""

import threading
from collections.abc import Mapping
from contextlib import nullcontext

from ascend_overlay.connectors.disagg.payload import Cargo, Parcel, Pattern
from ascend_overlay.connectors.disagg.recent import Recent
from ascend_overlay.connectors.errors import CALLED_OFF, TransferError
from ascend_overlay.connectors.jobs import Loan
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.channel import Lane
from ascend_overlay.connectors.transport.messages import (
    Carry,
    Done,
    LaneKind,
    Message,
    Moved,
    Staged,
)
from ascend_overlay.connectors.transport.rpc import Connection, Listener
from ascend_overlay.devices.interface import Device
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import BlockCopier

_MAX_WAIT_SECONDS = 600


class Counter:
    def __init__(
        self,
        host: str,
        device: Device,
        mover: BlockCopier,
        tensors: Mapping[str, BlockBytes],
        lanes: Mapping[LaneKind, Lane],
        is_pushed: bool,
    ) -> None:
        self._device, self._mover, self._tensors = device, mover, tensors
        self._lanes, self._is_pushed = lanes, is_pushed
        self._changed = threading.Condition()
        self._open: dict[str, Loan] = {}
        self._over: Recent[str, str] = Recent(4096)
        self._listener = Listener(Address(host, 0), self._answer)
        self.address = self._listener.address

    def open(self, ticket: str, loan: Loan) -> None:
        with self._changed:
            self._open[ticket] = loan
            self._changed.notify_all()

    def tidy(self) -> None:
        with self._changed:
            for ticket in [ticket for ticket, loan in self._open.items() if loan.is_over]:
                self._over[ticket] = self._open.pop(ticket).error or CALLED_OFF

    def close(self) -> None:
        self._listener.close()

    def _answer(self, connection: Connection, request: Message) -> Message:
        if not isinstance(request, Carry) or request.lane not in self._lanes:
            raise TransferError("this worker does not take that request")
        self._device.enter_thread()
        cargo: Cargo
        if request.pieces:
            loan = self._loan(request.ticket, connection)
            cargo = Parcel(self._mover, self._tensors, loan, request.pieces)
        else:
            cargo = Pattern(request.ticket)
        return serve(connection, self._lanes[request.lane], cargo, self._is_pushed)

    def _loan(self, ticket: str, connection: Connection) -> Loan:
        """A peer can learn of a ticket before we do, as orders come only with the next step."""
        with self._changed:
            for _ in range(_MAX_WAIT_SECONDS):
                if ticket in self._open:
                    return self._open[ticket]
                if ticket in self._over or connection.is_broken:
                    break
                self._changed.wait_for(lambda: ticket in self._open, 1)
            raise TransferError(self._over.get(ticket, "it keeps no blocks for the request"))


def serve(connection: Connection, lane: Lane, cargo: Cargo, is_pushed: bool) -> Done:
    staging = lane.for_peers
    if cargo.nbytes > staging.slot_bytes:
        raise TransferError(f"{cargo.nbytes:,} bytes do not fit a slot of {staging.slot_bytes:,}")
    with staging.slot() as slot:
        if not is_pushed:
            cargo.pack(slot.buffer)
        with staging.receiving(slot) if is_pushed else nullcontext():
            connection.ask(Staged(slot.address), Moved)
        if is_pushed:
            cargo.unpack(slot.buffer)
    return Done()
