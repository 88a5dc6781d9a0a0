"""The addresses of the host names in allowed_peers, which change when a peer is replaced."""

import socket
import threading
import time
from contextlib import suppress
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address

FRESH_SECONDS = 5.0
_WAIT_SECONDS = 0.2  # for a later look-up, as a request or an engine step is waiting


class HostName:
    def __init__(self, name: str) -> None:
        self._name = name
        self._addresses: frozenset[IPv4Address | IPv6Address] = frozenset()
        self._looking = threading.Lock()
        self._looking.acquire()
        self._look_up()

    def addresses(self) -> frozenset[IPv4Address | IPv6Address]:
        """Gives the last known ones, after a short wait for new ones if those are old."""
        is_old = time.monotonic() > self._looked_up + FRESH_SECONDS
        if is_old and self._looking.acquire(blocking=False):
            thread = threading.Thread(target=self._look_up, name="kv-host-name", daemon=True)
            thread.start()
            thread.join(_WAIT_SECONDS)
        return self._addresses

    def _look_up(self) -> None:
        with suppress(OSError, ValueError):  # a name server that fails must not cut peers off
            found = socket.getaddrinfo(self._name, None, type=socket.SOCK_STREAM)
            self._addresses = frozenset(ip_address(place[0]) for *_, place in found)
        self._looked_up = time.monotonic()
        self._looking.release()


@cache
def host_name(name: str) -> HostName:
    """Gives this process's one record of a name, which is looked up at its first use."""
    return HostName(name)
