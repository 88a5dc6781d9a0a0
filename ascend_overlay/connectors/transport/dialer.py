"""Opens connections to peers, and keeps them for a moment."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ascend_overlay.connectors.failure import CALLED_OFF, TransferError
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.connection import (
    SILENCE_SECONDS,
    Connection,
    SilenceError,
    lost,
)

_KEPT_SECONDS = SILENCE_SECONDS / 2  # well before the peer hangs up
# So that all that queued for a frozen peer fails now, and not each after its own wait.
_SHUNNED_SECONDS = 1.0


class Dialer:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[float, Connection]] = []
        self._busy: set[Connection] = set()
        self._silent: dict[Address, tuple[float, str]] = {}
        self._is_closed = False

    @contextmanager
    def connection(self, peer: Address) -> Iterator[Connection]:
        with self._lock:
            now = time.monotonic()
            self._silent = {key: entry for key, entry in self._silent.items() if entry[0] > now}
            if peer in self._silent:
                raise TransferError(self._silent[peer][1])
        try:
            with self._using(self._kept(peer) or _connect(peer)) as connection:
                yield connection
        except SilenceError as error:
            with self._lock:
                self._silent[peer] = time.monotonic() + _SHUNNED_SECONDS, str(error)
            raise

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for connection in self._busy:
                connection.interrupt()
            while self._idle:
                self._idle.pop()[1].close()

    @contextmanager
    def _using(self, connection: Connection) -> Iterator[Connection]:
        try:
            with self._lock:
                if self._is_closed:
                    raise TransferError(CALLED_OFF)
                self._busy.add(connection)
            yield connection
        except BaseException:
            connection.is_broken = True  # it is in the middle of an exchange
            raise
        finally:
            with self._lock:
                self._busy.discard(connection)
                if connection.is_broken:
                    connection.close()
                else:
                    self._idle.append((time.monotonic() + _KEPT_SECONDS, connection))

    def _kept(self, peer: Address) -> Connection | None:
        with self._lock:
            while self._idle and self._idle[0][0] < time.monotonic():
                self._idle.pop(0)[1].close()
            for entry in [entry for entry in reversed(self._idle) if entry[1].peer == peer]:
                self._idle.remove(entry)
                if entry[1].is_idle():
                    return entry[1]
                entry[1].close()
        return None


def _connect(peer: Address) -> Connection:
    try:
        return Connection(socket.create_connection(peer, SILENCE_SECONDS), peer)
    except OSError as error:
        raise lost(peer, error) from None
