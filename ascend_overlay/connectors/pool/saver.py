"""A worker's thread that saves to the pool, behind the layers. No step waits for it."""

from collections.abc import Callable, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ascend_overlay.connectors.failure import CALLED_OFF, TransferError, describe
from ascend_overlay.connectors.loan import Loan
from ascend_overlay.connectors.pool.porter import Objects, Porter
from ascend_overlay.connectors.pool.store import Store


@dataclass(eq=False)
class Saving:
    loan: Loan
    objects: list[Objects]
    bands_written: int = 0
    unpublished: list[str] = field(default_factory=list)


class Saver:
    def __init__(self, store: Store, porter: Porter, bands: Sequence[Set[str]]) -> None:
        """With no bands, objects are put whole."""
        self._store, self._porter, self._bands = store, porter, bands
        self._thread = ThreadPoolExecutor(1, "kv-pool-save")

    def write_until(self, saving: Saving, bands: int) -> None:
        self._thread.submit(self._attempt, self._write_until, saving, bands)

    def conclude(self, saving: Saving, is_sound: bool) -> None:
        self._thread.submit(self._attempt, self._conclude, saving, is_sound)

    def close(self) -> None:
        self._thread.shutdown()

    def _attempt(self, work: Callable[[Saving, Any], None], saving: Saving, argument: Any) -> None:
        try:
            saving.loan.check_open()
            work(saving, argument)
        except Exception as error:
            saving.loan.end(describe(error))
            unpublished, saving.unpublished = saving.unpublished, []
            self._store.revoke(unpublished)

    def _write_until(self, saving: Saving, bands: int) -> None:
        for band in self._bands[saving.bands_written : bands]:
            if not saving.bands_written:
                saving.objects = [self._reserve(saving, each) for each in saving.objects]
            for each in saving.objects:
                self._porter.save(saving.loan, each, band)
            saving.bands_written += 1

    def _reserve(self, saving: Saving, wanted: Objects) -> Objects:
        ours = self._store.begin_writing(list(wanted.positions), wanted.format.nbytes)
        saving.unpublished += ours
        return _only(wanted, ours)

    def _conclude(self, saving: Saving, is_sound: bool) -> None:
        if not is_sound:
            raise TransferError(CALLED_OFF)
        if self._bands:
            self._write_until(saving, len(self._bands))  # Mooncake would publish it with gaps
            self._store.publish(saving.unpublished)
            saving.unpublished = []
        else:
            for each in saving.objects:
                there = self._store.has(keys := list(each.positions))
                new = [key for key, is_there in zip(keys, there, strict=True) if not is_there]
                self._porter.save(saving.loan, _only(each, new), None)
        saving.loan.end()


def _only(wanted: Objects, keys: list[str]) -> Objects:
    return wanted._replace(positions={key: wanted.positions[key] for key in keys})
