"""The pool's worker side: when each layer waits for its load, and when it is saved."""

import os
from collections.abc import Set
from typing import Any, NamedTuple

from ascend_overlay.connectors.base import WorkerSide
from ascend_overlay.connectors.cache_groups import Group
from ascend_overlay.connectors.errors import logger
from ascend_overlay.connectors.jobs import Terms
from ascend_overlay.connectors.pool.format import Format, divide_into_bands
from ascend_overlay.connectors.pool.io import (
    Loader,
    Loading,
    Objects,
    Porter,
    Saver,
    Saving,
    length_of,
    sections_in,
)
from ascend_overlay.connectors.pool.settings import read_pool_settings, read_store_settings
from ascend_overlay.connectors.pool.store import Store

# For each kind of cache, block hashes by position.
Hashes = dict[Group, dict[int, str]]


class Share(NamedTuple):
    """Workers that hold the same heads have the same keys, and take turns to write them."""

    format: Format
    turn: int
    turns: int


class Setup(NamedTuple):
    """Comes once. Workers take their keys from it, so cannot disagree with the scheduler."""

    shares: list[list[Share]]  # each worker's


class Load(NamedTuple):
    terms: Terms
    hashes: Hashes


class Save(NamedTuple):
    terms: Terms
    hashes: Hashes


class Verdict(NamedTuple):
    """Whether the step that computed a save's blocks was sound on every worker."""

    loan: int
    is_sound: bool


class AtStake(NamedTuple):
    """The blocks that are wrong if one of this step's loads fails."""

    ids: set[int]


class PoolWorker(WorkerSide):
    def __init__(self, transfer_config: Any, *args: Any) -> None:
        super().__init__(*args)
        self._is_layerwise = read_pool_settings(transfer_config).use_layerwise
        settings, _ = read_store_settings(os.environ)
        self._store = Store(settings, settings.global_segment_size)
        if size := settings.global_segment_size:
            logger.info(
                "This worker's memory grows by up to %d MiB as the pool fills "
                "(global_segment_size).",
                size // 2**20,
            )
        self._savings: dict[int, Saving] = {}  # until their verdicts
        # These are the current step's.
        self._loading: Loading | None = None
        self._at_stake: set[int] = set()
        self._new_savings: list[Saving] = []
        self._uncomputed: list[set[str]] = []  # of each band
        self._shares: list[Share] = []  # with which the threads begin

    def _set_up(self, shares: list[Share]) -> None:
        self._shares, formats = shares, [share.format for share in shares]
        self._bands = divide_into_bands(formats) if self._is_layerwise else []
        self._band_of = {layer: n for n, band in enumerate(self._bands) for layer in band}
        self._parts: list[Set[str] | None] = [*self._bands] or [None]
        sizes = [length_of(sections_in(each, band)) for each in formats for band in self._parts]
        porter = Porter(self._store, self.mover, max(sizes, default=0))
        self._loader, self._saver = (
            Loader(self._store, porter),
            Saver(self._store, porter, self._bands),
        )

    def obey(self, items: list[Setup | Load | Save | Verdict | AtStake]) -> None:
        needed_now = []
        for order in items:
            if isinstance(order, Setup):
                self._set_up(order.shares[self.index])
            elif isinstance(order, AtStake):
                self._at_stake = order.ids
            elif isinstance(order, Verdict):
                self._saver.conclude(self._savings.pop(order.loan), order.is_sound)
            elif isinstance(order, Save):
                saving = Saving(
                    self.borrow(order.terms), self._objects(order.hashes, for_each_expert=True)
                )
                self._savings[order.terms.number] = saving
                self._new_savings.append(saving)
            else:
                load = self.borrow(order.terms), self._objects(order.hashes, for_each_expert=False)
                if order.terms.waiting:
                    self._loader.begin(Loading([load], self._parts))
                else:
                    needed_now.append(load)
        if needed_now:
            self._loading = Loading(needed_now, self._parts)
            self._loader.begin(self._loading)
        if self._new_savings:
            self._uncomputed = [set(band) for band in self._bands]

    def before_layer(self, layer: str) -> None:
        if self._loading:
            bands = self._band_of.get(layer, len(self._parts) - 1) + 1
            self._loader.wait_for(self._loading, bands)

    def after_layer(self, layer: str) -> None:
        if not self._uncomputed:
            return
        band = self._uncomputed[self._band_of[layer]]
        band.discard(layer)
        if not band:
            done = next((n for n, left in enumerate(self._uncomputed) if left), len(self._bands))
            for saving in self._new_savings:
                self._saver.write_until(saving, done)

    def end_step(self) -> None:
        if self._shares:
            self._loader.fail_if_stalled()
        if self._loading:
            self._loader.wait_for(self._loading, len(self._parts))
            if self._loading.has_failed:
                self.invalid_blocks = self._at_stake
        self._loading, self._new_savings, self._uncomputed = None, [], []

    def close(self) -> None:
        super().close()
        for saving in self._savings.values():
            self._saver.conclude(saving, is_sound=False)
        if self._shares:
            self._loader.close()
            self._saver.close()
        self._store.close()

    def _objects(self, hashes: Hashes, for_each_expert: bool) -> list[Objects]:
        found = []
        for format, turn, turns in self._shares:
            positions: dict[str, list[int]] = {}
            for position, block_hash in hashes[format.group].items():
                if not for_each_expert or position % turns == turn:
                    positions.setdefault(format.key(block_hash), []).append(position)
            if positions:
                found.append(Objects(format, positions))
        return found
