"""A worker's thread that loads from the pool, ahead of the layers that wait for it."""

import threading
import time
from collections.abc import Sequence, Set
from concurrent.futures import ThreadPoolExecutor

from ascend_overlay.connectors.failure import describe
from ascend_overlay.connectors.loan import Loan
from ascend_overlay.connectors.pool.porter import Objects, Porter
from ascend_overlay.connectors.pool.store import Store

_STALL_SECONDS = 5.0  # that a step waits for a load which does not advance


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
            self.has_failed |= error is not None
            for loan, _ in self.loads:
                loan.end(error)
            self._changed.notify_all()

    def wait_for(self, bands: int) -> None:
        """Returns once so many are loaded, or the loading has failed and touches no block."""
        with self._changed:
            seen, deadline = None, 0.0
            while self._bands_done < bands and not self.has_failed:
                if seen != (seen := sum(loan.nbytes for loan, _ in self.loads)):
                    deadline = time.monotonic() + _STALL_SECONDS
                if time.monotonic() > deadline:
                    self.end(f"the pool gave nothing for {_STALL_SECONDS:g} s")
                else:
                    self._changed.wait(0.5)
        for loan, _ in self.loads if self.has_failed else ():
            loan.wait_for_copies()


class Loader:
    """One thread, as Mooncake keeps one read session for each key, whoever began it."""

    def __init__(self, store: Store, porter: Porter) -> None:
        self._store, self._porter = store, porter
        self._thread = ThreadPoolExecutor(1, "kv-pool-load")

    def begin(self, loading: Loading) -> None:
        self._thread.submit(self._load, loading)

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
            loading.end(describe(error))
        if None not in loading.bands:
            self._store.end_reading(keys)
