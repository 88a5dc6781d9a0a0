"""Finds the address at which each layerwise decoder can call the proxy back."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.errors import OverlayError

_LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


def callback_addresses(listen: Address, decoders: Sequence[str]) -> dict[str, Address]:
    """Return an address for each decoder's URL, or refuse to start if a decoder could use none.

    Decoders get an IP address and never a name, since by default they allow only addresses.
    """
    # asyncio takes an empty host for every interface of both IP versions.
    own = _resolve(listen.host) if listen.host else ["0.0.0.0", "::"]
    if not own:
        raise OverlayError(f"--host {listen.host} does not resolve. Give an address of this host.")
    if _family(own[0]) == socket.AF_INET6 and ip_address(own[0]).is_link_local:
        raise OverlayError(
            f"Decoders cannot call the proxy back at the link-local address {listen.host}. Give "
            "--host another address of this host."
        )
    hosts = {url: _callback_host(own, str(urlsplit(url).hostname)) for url in decoders}
    # A decoder whose name does not resolve yet is taken to be on the network of the others.
    shared = next((h for h in hosts.values() if h and not ip_address(h).is_loopback), None)
    addresses = {}
    for url, host in hosts.items():
        if host is None and not _resolve(str(urlsplit(url).hostname)):
            host = shared
        if host is None:
            raise OverlayError(_why_unreachable(url, listen.host, own))
        addresses[url] = Address(host, listen.port)
    return addresses


def _callback_host(own: Sequence[str], decoder: str) -> str | None:
    """Pick the decoder's way to the proxy, among the addresses that the proxy listens on."""
    for host in own:
        if not (ip_address(host).is_loopback or ip_address(host).is_unspecified):
            return host
    targets = _resolve(decoder)
    wildcards = [_family(host) for host in own if ip_address(host).is_unspecified]
    for target in targets:
        if _family(target) in wildcards and (source := _source_address(target)):
            return source
    if any(map(_is_on_this_host, targets)):
        return _LOOPBACK[wildcards[0]] if wildcards else own[0]
    return None


def _why_unreachable(decoder: str, host: str, own: Sequence[str]) -> str:
    start = f"With --layerwise, the decoder {decoder} must call the proxy back"
    if ip_address(own[0]).is_loopback:
        return (
            f"{start}, but it is not on this host and --host is {host}. Give --host this host's "
            "address on the decoders' network, or 0.0.0.0 (:: for IPv6)."
        )
    return (
        f"{start}, but no route leads there from --host {host}. Check the URL, and give --host "
        "this host's address on the decoders' network, or 0.0.0.0 for IPv4 and :: for IPv6."
    )


def _resolve(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [str(address[0]) for *_, address in found]


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _source_address(target: str) -> str | None:
    """Ask the routing table which of this host's addresses leads to `target`."""
    with suppress(OSError), socket.socket(_family(target), socket.SOCK_DGRAM) as probe:
        probe.connect((target, 9))  # a UDP socket sends nothing to connect
        return str(probe.getsockname()[0])
    return None


def _is_on_this_host(host: str) -> bool:
    with suppress(OSError), socket.socket(_family(host), socket.SOCK_DGRAM) as probe:
        probe.bind((host, 0))
        return True
    return False
