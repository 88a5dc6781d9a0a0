"""Finds out which process of a deployment has been killed, frozen or cut off.

Every process counts up its own key in a store that the leader serves. The leader watches all the
counts, and publishes the name of the first that stands still. The others watch the leader's.
"""

import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch.distributed import DistError, PrefixStore, TCPStore

BEAT_SECONDS = 0.5
_BEATS_TO_PUBLISH = 3  # one to write the name, one for the others to read it, and one to spare
_PREFIX, _LOST = "ascend-overlay-heartbeat", "lost"


class Roster(NamedTuple):
    """Describes the processes that watch each other."""

    host: str
    port: int  # of the leader's TCPStore
    names: Sequence[str]  # the leader's comes first
    timeout: float  # in seconds


class Heartbeat:
    """Beats as `name` until it is stopped, and calls `on_loss` once with a lost process's name."""

    def __init__(self, roster: Roster, name: str, on_loss: Callable[[str], None]) -> None:
        self._roster, self._name, self._on_loss = roster, name, on_loss
        self._leader = roster.names[0]
        self._watched = roster.names[1:] if name == self._leader else [self._leader]
        self._counts = dict.fromkeys(self._watched, 0)
        self._lost = ""
        self._stopped = threading.Event()
        # Two threads, as a call to the store of a frozen leader never returns.
        for work in self._beat, self._watch:
            threading.Thread(target=work, name="heartbeat", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _beat(self) -> None:
        try:
            client = TCPStore(self._roster.host, self._roster.port, wait_for_workers=False)
            store = PrefixStore(_PREFIX, client)
            # Reading a key that does not exist would wait for it.
            store.append(_LOST, "")  # type: ignore[attr-defined]
            for name in self._watched:
                store.add(name, 0)
            while not self._stopped.is_set():
                store.add(self._name, 1)
                if self._lost and self._name == self._leader:
                    store.set(_LOST, self._lost)
                lost, *counts = store.multi_get([_LOST, *self._watched])
                self._counts = dict(zip(self._watched, map(int, counts), strict=True))
                if lost:
                    self._lost = lost.decode()
                self._stopped.wait(BEAT_SECONDS)
        except DistError:
            self._lost = self._lost or self._leader

    def _watch(self) -> None:
        # Silence is counted in our own beats, so that a pause of the whole host blames nobody.
        silent, before = dict.fromkeys(self._watched, 0), self._counts
        while not self._lost:
            if self._stopped.wait(BEAT_SECONDS):
                return
            counts = self._counts
            for name, count in counts.items():
                # A count of 0 is that of a process which is still starting.
                silent[name] = silent[name] + 1 if 0 < count == before[name] else 0
            before = counts
            longest = max(silent, key=silent.__getitem__)
            if silent[longest] * BEAT_SECONDS >= self._roster.timeout:
                self._lost = self._lost or longest
        linger = _BEATS_TO_PUBLISH * BEAT_SECONDS if self._name == self._leader else 0
        if not self._stopped.wait(linger):
            self._on_loss(self._lost)
