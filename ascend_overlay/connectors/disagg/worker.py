"""The worker side of both prefill/decode connectors."""

from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from ascend_overlay.connectors.base import WorkerSide
from ascend_overlay.connectors.disagg.payload import padded
from ascend_overlay.connectors.disagg.settings import PUSH, read_disagg_settings
from ascend_overlay.connectors.disagg.transfer_client import Courier, Route, Shipment
from ascend_overlay.connectors.disagg.transfer_server import Counter
from ascend_overlay.connectors.errors import logger
from ascend_overlay.connectors.jobs import Loan, Terms
from ascend_overlay.connectors.transport import mooncake
from ascend_overlay.connectors.transport.channel import IN_FLIGHT, Lane
from ascend_overlay.connectors.transport.messages import Endpoint, LaneKind
from ascend_overlay.connectors.transport.peers import own_host
from ascend_overlay.errors import OverlayError


class Serve(NamedTuple):
    """Let the holders of this ticket read or write these blocks."""

    terms: Terms
    ticket: str


class Ship(NamedTuple):
    """Pull or push these blocks."""

    terms: Terms
    ticket: str
    routes: list[bytes]  # each worker's, encoded once for each peer


def issues_tickets(transfer_config: Any) -> bool:
    pushes = transfer_config.kv_connector == PUSH
    return transfer_config.is_kv_consumer if pushes else transfer_config.is_kv_producer


class DisaggWorker(WorkerSide):
    def __init__(self, transfer_config: Any, *args: Any) -> None:
        super().__init__(*args)
        settings, host = read_disagg_settings(transfer_config), own_host()
        self._pushes = transfer_config.kv_connector == PUSH
        self._by_name = {tensor.name: tensor for tensor in self.tensors}
        largest = max((tensor.nbytes for tensor in self.tensors), default=0)
        slot_bytes = padded(max(settings.staging_size // (2 * IN_FLIGHT), largest))
        lanes: dict[LaneKind, Lane] = {
            "host": Lane(host, settings.protocol, settings.device_name, slot_bytes)
        }
        if settings.use_ascend_direct and self._can_go_direct():
            try:
                lanes["device"] = Lane(host, "ascend", "", slot_bytes, self.device.torch_device)
            except OverlayError as error:
                logger.warning("KV transfers are staged through the host. %s", error)
        shared = self.device, self.mover, self._by_name, lanes, self._pushes
        self._courier = Courier(*shared)
        self._counter = Counter(host, *shared) if issues_tickets(transfer_config) else None
        if self._counter:
            addresses = {kind: lane.address for kind, lane in lanes.items()}
            self.endpoint = Endpoint(self._counter.address, addresses, slot_bytes)
        self._in_this_step: list[Shipment] = []

    def _can_go_direct(self) -> bool:
        """The front end has said why not."""
        return self.device.torch_type == "npu" and mooncake.has_ascend_transport()

    def obey(self, items: list[Serve | Ship]) -> None:
        for order in items:
            loan = self.borrow(order.terms)
            if isinstance(order, Ship):
                routes = _decode_routes(order.routes[self.index])
                shipment = Shipment(loan, order.ticket, routes, self._by_name)
                if self._pushes:
                    self._in_this_step.append(shipment)
                else:
                    self._courier.dispatch(shipment)
            elif self._counter:
                self._counter.open(order.ticket, loan)

    def end(self, loan: Loan, error: str | None) -> None:
        if error is None and loan.terms.waiting:  # a prefiller says that it has pushed it all
            blocks = loan.terms.blocks
            if loan.nbytes < sum(len(blocks[each.group]) * each.nbytes for each in self.tensors):
                error = "the prefiller sent only a part of the blocks"
        loan.end(error)

    def before_layer(self, layer: str) -> None:
        """A decoder runs a request only when all of it has arrived."""

    def after_layer(self, layer: str) -> None:
        for shipment in self._in_this_step:
            self._courier.dispatch(shipment, layer)

    def end_step(self) -> None:
        while self._in_this_step:
            self._courier.dispatch(self._in_this_step.pop())
        if self._counter:
            self._counter.tidy()

    def close(self) -> None:
        super().close()
        self._courier.close()
        if self._counter:
            self._counter.close()


@lru_cache(256)
def _decode_routes(encoded: bytes) -> list[Route]:
    return msgspec.msgpack.decode(encoded, type=list[Route])
