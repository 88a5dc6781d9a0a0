"""A worker's thread that loads from the pool, ahead of the layers that wait for it."""

import threading
import time
from collections.abc import Sequence, Set
from concurrent.futures import ThreadPoolExecutor

from ascend_overlay.connectors.failure import describe
from ascend_overlay.connectors.loan import Loan
from ascend_overlay.connectors.pool.porter import DamageError, Objects, Porter
from ascend_overlay.connectors.pool.store import Store

_STALL_SECONDS = 5.0
STALLED = f"the pool gave nothing for {_STALL_SECONDS:g} s"


class Loading:
    """Loads that advance together, a band at a time, and fail together."""

    def __init__(
        self, loads: list[tuple[Loan, list[Objects]]], bands: Sequence[Set[str] | None]
    ) -> None:
        self.loads, self.bands = loads, bands
        self.has_failed = False
        self._changed = threading.Condition()
        self._bands_done = 0

    def advance(self) -> None:
        with self._changed:
            self._bands_done += 1
            if self._bands_done == len(self.bands):
                self.end(None)
            self._changed.notify_all()

    def end(self, error: str | None) -> None:
        with self._changed:
            self.has_failed |= self._bands_done < len(self.bands)
            for loan, _ in self.loads:
                loan.end(error)
            self._changed.notify_all()

    def has_reached(self, bands: int, seconds: float) -> bool:
        """Or has failed."""
        with self._changed:
            return self._changed.wait_for(
                lambda: self._bands_done >= bands or self.has_failed, seconds
            )


class Loader:
    """One thread, as Mooncake keeps one read session for each key, whoever began it."""

    def __init__(self, store: Store, porter: Porter) -> None:
        self._store, self._porter = store, porter
        self._thread = ThreadPoolExecutor(1, "kv-pool-load")
        self._queued: set[Loading] = set()

    def begin(self, loading: Loading) -> None:
        self._queued.add(loading)
        self._thread.submit(self._load, loading)
        self.fail_if_stalled()

    def wait_for(self, loading: Loading, bands: int) -> None:
        """Returns once so many are loaded, or the loading has failed and touches no block."""
        while not loading.has_reached(bands, 0.2):
            self.fail_if_stalled()
        for loan, _ in loading.loads if loading.has_failed else ():
            loan.wait_for_copies()

    def fail_if_stalled(self) -> None:
        """Mooncake may wait a minute for a frozen server. Nothing waits behind it that long."""
        if (since := self._porter.fetching_since) and time.monotonic() > since + _STALL_SECONDS:
            for loading in self._queued.copy():
                loading.end(STALLED)

    def close(self) -> None:
        self._thread.shutdown()

    def _load(self, loading: Loading) -> None:
        keys = list({k for _, own in loading.loads for each in own for k in each.positions})
        try:
            for band in loading.bands:
                for loan, _ in loading.loads:
                    loan.check_open()
                if band is not None:
                    self._store.begin_reading(keys)
                for loan, own in loading.loads:
                    for wanted in own:
                        self._porter.load(loan, wanted, band)
                loading.advance()
        except Exception as error:
            if isinstance(error, DamageError):  # or no save would ever replace it
                self._store.remove(keys)
            loading.end(describe(error))
        self._queued.discard(loading)
        if None not in loading.bands:
            self._store.end_reading(keys)
