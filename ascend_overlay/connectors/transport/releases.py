"""Sends releases until they arrive. A lost one would keep a peer's blocks until their timeout."""

import threading
import time
from collections.abc import Callable, Iterable

from ascend_overlay.connectors.clock import Clock
from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import ClaimRelease, ClaimReplies, LeaseUpdate
from ascend_overlay.connectors.transport.rpc import ConnectionPool

_RETRY_SECONDS = 1.0
_MAX_PEERS = 256
_MAX_WAITING = 16384  # for each peer
_MAX_BATCH = 1024


class ReleaseSender:
    """Retries releases in a thread for each peer. A release that arrives twice does no harm."""

    def __init__(
        self,
        clock: Clock,
        give_up_seconds: float,
        on_give_up: Callable[[Address, Exception], None] | None = None,
    ) -> None:
        """Drop a peer's releases once it has failed for `give_up_seconds` in a row."""
        self._clock, self._give_up_seconds, self._on_give_up = clock, give_up_seconds, on_give_up
        self._connections = ConnectionPool()
        self._lock = threading.Lock()
        self._waiting: dict[Address, list[ClaimRelease]] = {}
        self._threads: list[threading.Thread] = []
        self._closing = threading.Event()

    def send(self, peer: Address, releases: Iterable[ClaimRelease]) -> None:
        """Queue `releases`. Those beyond the limits are dropped, and left to the peer's timeout."""
        with self._lock:
            if peer not in self._waiting:
                if len(self._waiting) >= _MAX_PEERS or self._closing.is_set():
                    return
                self._waiting[peer] = []
                thread = threading.Thread(None, self._deliver, "kv-releases", [peer], daemon=True)
                self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                thread.start()
            self._waiting[peer] += releases
            del self._waiting[peer][_MAX_WAITING:]

    def flush(self, seconds: float) -> None:
        """Wait up to `seconds` of real time for the queued releases to arrive."""
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def close(self) -> None:
        with self._lock:
            self._closing.set()
        self._connections.close()
        for thread in self._threads:
            thread.join()

    def _deliver(self, peer: Address) -> None:
        answered = self._clock.now()
        while not self._closing.is_set():
            with self._lock:
                batch = self._waiting[peer][:_MAX_BATCH]
                if not batch:
                    del self._waiting[peer]
                    return
            try:
                with self._connections.connection(peer) as connection:
                    connection.ask(LeaseUpdate([], batch), ClaimReplies)
            except (TransferError, UnicodeError) as error:  # the second for a host that is no name
                if self._clock.now() - answered >= self._give_up_seconds:
                    self._give_up(peer, error)
                    return
                self._clock.wait(self._closing, _RETRY_SECONDS)
                continue
            answered = self._clock.now()
            with self._lock:
                del self._waiting[peer][: len(batch)]

    def _give_up(self, peer: Address, error: Exception) -> None:
        with self._lock:
            del self._waiting[peer]
        if self._on_give_up:
            self._on_give_up(peer, error)
