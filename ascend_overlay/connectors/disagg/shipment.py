"""Cuts a loan's bytes into parcels, as its layers become ready."""

import threading
from collections import deque
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ascend_overlay.connectors.disagg.cargo import ALIGNMENT, padded
from ascend_overlay.connectors.loan import Loan
from ascend_overlay.connectors.transport.messages import Endpoint, Piece
from ascend_overlay.kv_cache.block_layout import BlockBytes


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
