"""Takes one slot's cargo from one worker to another: the caller's part, and the peer's."""

from contextlib import nullcontext

from ascend_overlay.connectors.disagg.cargo import Cargo
from ascend_overlay.connectors.failure import TransferError
from ascend_overlay.connectors.transport.connection import Connection
from ascend_overlay.connectors.transport.dialer import Dialer
from ascend_overlay.connectors.transport.lane import Lane
from ascend_overlay.connectors.transport.messages import Carry, Done, Endpoint, Moved, Staged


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
