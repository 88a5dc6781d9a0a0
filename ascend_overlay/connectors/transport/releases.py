"""Sends releases until they arrive. A lost one would keep a peer's blocks until their timeout."""

import threading
import time
from collections.abc import Iterable

from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import ClaimRelease, ClaimReplies, LeaseUpdate
from ascend_overlay.connectors.transport.rpc import ConnectionPool

_RETRY_SECONDS = 1.0
_GIVE_UP_SECONDS = 600.0  # of failures in a row: beyond the default timeout of unclaimed blocks
_MAX_PEERS = 256
_MAX_WAITING = 16384  # for each peer
_MAX_BATCH = 1024


class ReleaseSender:
    """Has a thread for each peer that is owed a release. To send one twice does no harm."""

    def __init__(self) -> None:
        self._connections = ConnectionPool()
        self._lock = threading.Lock()
        self._waiting: dict[Address, list[ClaimRelease]] = {}
        self._threads: list[threading.Thread] = []
        self._closing = threading.Event()

    def send(self, peer: Address, releases: Iterable[ClaimRelease]) -> None:
        """Returns at once. Releases beyond the limits are left to the peer's timeout."""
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

    def close(self) -> None:
        with self._lock:
            self._closing.set()
        self._connections.close()
        for thread in self._threads:
            thread.join()

    def _deliver(self, peer: Address) -> None:
        answered = time.monotonic()
        while not self._closing.is_set():
            with self._lock:
                batch = self._waiting[peer][:_MAX_BATCH]
                if not batch or time.monotonic() > answered + _GIVE_UP_SECONDS:
                    del self._waiting[peer]
                    return
            try:
                with self._connections.connection(peer) as connection:
                    connection.ask(LeaseUpdate([], batch), ClaimReplies)
            except (TransferError, UnicodeError):  # the second for a host that is no name
                self._closing.wait(_RETRY_SECONDS)
                continue
            answered = time.monotonic()
            with self._lock:
                del self._waiting[peer][: len(batch)]
