"""Finds this host's address, and decides which peers it may connect to."""

import ipaddress
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from ipaddress import IPv4Address, IPv6Address, ip_address

from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.errors import OverlayError

FRESH_SECONDS = 5.0
_WAIT_SECONDS = 0.2  # for a later look-up, as a request or an engine step is waiting


class HostName:
    """The addresses of a name in allowed_peers, which change when a peer is replaced."""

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


_LOOPBACK = ("127.0.0.0/8", "::1", "localhost")


@cache
def own_host() -> str:
    """Return the address at which peers reach this server."""
    from vllm.utils.network_utils import get_ip

    name = get_ip()
    with suppress(OSError):
        host = str(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0][4][0])
        if not ipaddress.ip_address(host).is_unspecified:
            return host
    raise OverlayError(
        f"Peers cannot reach this server at {name}. Set VLLM_HOST_IP to its address on their "
        "network."
    )


@cache
def default_peers(host: str) -> tuple[str, ...]:
    return *_LOOPBACK, host, *_subnets_of(host)


def has_neighbours(host: str) -> bool:
    """Tells whether its subnet holds other addresses. A loopback address needs none."""
    sizes = (ipaddress.ip_network(each, strict=False).num_addresses for each in _subnets_of(host))
    return ipaddress.ip_address(host).is_loopback or any(size > 1 for size in sizes)


def _subnets_of(host: str) -> Iterator[str]:
    import psutil

    for addresses in psutil.net_if_addrs().values():
        for each in addresses:
            if each.address == host and each.netmask:
                yield f"{host}/{int(ipaddress.ip_address(each.netmask)).bit_count()}"


class AllowedPeers:
    """Decides which hosts a request may name. A listed name admits itself and its addresses.

    Only listed names are looked up: to look up one that a client chose would be a contact.
    """

    def __init__(self, entries: Iterable[str]) -> None:
        self._names: set[str] = set()
        self._networks: list[ipaddress.IPv4Network | ipaddress.IPv6Network] = []
        for entry in map(str.strip, entries):
            try:
                self._networks.append(ipaddress.ip_network(entry, strict=False))
            except ValueError:
                if not entry or set(entry) & set("/:*, ") or entry.replace(".", "").isdigit():
                    raise OverlayError(
                        f"allowed_peers holds {entry!r}. Give addresses, networks such as "
                        "10.0.0.0/16, or host names, each without a port."
                    ) from None
                self._names.add(entry.lower())

    def unresolved_names(self) -> list[str]:
        return sorted(name for name in self._names if not host_name(name).addresses())

    def check(self, host: str) -> None:
        try:
            address = ipaddress.ip_address(host)
            allowed = any(address in network for network in self._networks) or any(
                address in host_name(name).addresses() for name in self._names
            )
        except ValueError:
            allowed = host.lower() in self._names
        if not allowed:
            raise TransferError(
                f"{host} is not an allowed peer. If it is one of yours, add it to allowed_peers "
                "in kv_connector_extra_config"
            )
