"""The threads with which a claimant's worker pulls or pushes."""

import secrets
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ascend_overlay.connectors.disagg.cargo import Parcel, Pattern
from ascend_overlay.connectors.disagg.exchange import carry
from ascend_overlay.connectors.disagg.shipment import Shipment
from ascend_overlay.connectors.failure import TransferError, describe, logger
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.dialer import Dialer
from ascend_overlay.connectors.transport.lane import IN_FLIGHT, Lane
from ascend_overlay.connectors.transport.messages import Carry, Endpoint, LaneKind
from ascend_overlay.devices.interface import Device
from ascend_overlay.kv_cache.block_layout import BlockBytes
from ascend_overlay.kv_cache.copier import BlockCopier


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
