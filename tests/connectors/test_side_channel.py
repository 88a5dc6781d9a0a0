"""Messages, and whom a server will talk to."""

import pickle
import socket
import struct
import time
from contextlib import closing, suppress
from types import SimpleNamespace

import msgspec
import psutil
import pytest
from msgspec import to_builtins

from ascend_overlay.connectors.clock import REAL_CLOCK
from ascend_overlay.connectors.disagg.leases import Claim, LeaseClient, LeaseTable, PeerEngine
from ascend_overlay.connectors.disagg.params import ParamsReader
from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.connectors.transport import messages, peers, rpc
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import (
    ClaimRequest,
    DescribeRequest,
    Done,
    Endpoint,
    EngineDescription,
)
from ascend_overlay.connectors.transport.rpc import ConnectionPool, Listener
from ascend_overlay.errors import OverlayError
from tests.support.deployment import PUSH, next_port
from tests.support.server import wait_until


@pytest.fixture
def listener():
    def answer(_, message):
        time.sleep(float(message.engine))
        return Done()

    with closing(Listener(Address("127.0.0.1", 0), answer)) as own:
        yield own


def _frame(body, version=messages.VERSION, length=None):
    return struct.pack("<4sHI", b"AOKV", version, length or len(body)) + body


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        (b"GET / HTTP", b"no KV connector"),
        (_frame(b"", version=2), b"speaks version 2"),
        (_frame(b"", length=messages.MAX_BYTES + 1), b"at most 16,777,216"),
        (_frame(pickle.dumps(DescribeRequest("0"))), b"malformed"),
        (_frame(msgspec.msgpack.encode({"type": "Hello", "engine": 1})), b"Expected `str`"),
    ],
    ids=["http", "version", "size", "pickle", "type"],
)
def test_a_bad_message_is_refused_and_the_listener_goes_on(listener, sent, reason):
    with socket.create_connection(listener.address, 30) as link:
        link.sendall(sent)
        assert reason in link.recv(1000)
    with closing(ConnectionPool()) as connections, connections.connection(listener.address) as own:
        assert own.ask(DescribeRequest("0"), Done) == Done()


def test_the_names_on_the_wire_are_those_of_version_1():
    names = {
        kind.__struct_config__.tag: kind.__struct_encode_fields__
        for kind in (*messages.Message.__subclasses__(), Endpoint)
    }
    # A server with no draft sends a description with version 1's fields alone.
    names["Description"] = tuple(to_builtins(EngineDescription("", "", "", "", [], [], [])))[1:]
    assert names == {
        "Alive": (),
        "Refused": ("reason",),
        "Hello": ("engine",),
        "Description": ("connector", "protocol", "model", "dtype", "groups", "shards", "endpoints"),
        "Update": ("holds", "releases"),
        "Granted": ("start",),
        "Spent": (),
        "Verdicts": ("items",),
        "Carry": ("ticket", "lane", "pieces"),
        "Staged": ("address",),
        "Moved": (),
        "Done": (),
        None: ("address", "lanes", "slot_bytes"),
    }
    assert messages.decode_failure("the request ended first").is_cancelled


def test_only_silence_times_out(request, monkeypatch):
    monkeypatch.setattr(rpc, "SILENCE_SECONDS", 1.0)
    monkeypatch.setattr(rpc, "_HEARTBEAT_SECONDS", 0.1)
    listener = request.getfixturevalue("listener")
    with closing(ConnectionPool()) as connections, socket.create_server(("127.0.0.1", 0)) as frozen:
        with connections.connection(listener.address) as own:
            assert own.ask(DescribeRequest("1.2"), Done) == Done()
        with (
            pytest.raises(TransferError, match="has not answered"),
            connections.connection(Address(*frozen.getsockname())) as own,
        ):
            own.ask(DescribeRequest("0"), Done)


def test_a_port_in_use_is_named(listener):
    with pytest.raises(OverlayError, match=f"port {listener.address.port} "):
        Listener(listener.address, None)


def _claims():
    return LeaseClient(
        EngineDescription("", "", "", "", [], [], []),
        peers.AllowedPeers(["::/127"]),
        False,
        REAL_CLOCK,
    )


def test_a_release_that_a_frozen_peer_missed_is_sent_later(monkeypatch):
    monkeypatch.setattr(rpc, "SILENCE_SECONDS", 0.2)
    leases, address = LeaseTable(480, False, REAL_CLOCK), Address("127.0.0.1", next_port())
    leases.issue("t", "prompt", 0)
    with closing(_claims()) as claims:
        with socket.create_server(address):
            claims.make(
                claim := Claim(PeerEngine(address, "engine"), ClaimRequest("t", "a", "prompt"))
            )
            assert claim.answered.wait(30)
            claims.release(claim, claim.error)
            time.sleep(0.5)
        with closing(Listener(address, lambda _, update: leases.update(update))):
            wait_until(lambda: not leases.is_open("t"), 10)


def test_a_peer_of_the_other_ip_version_is_named():
    channel = Address("::1", 1)
    theirs = EngineDescription("", "", "", "", [], [], [Endpoint(channel, {"host": channel}, 8)])
    with (
        closing(Listener(Address("127.0.0.1", 0), lambda *_: theirs)) as own,
        closing(_claims()) as claims,
    ):
        claims.make(
            claim := Claim(PeerEngine(own.address, "engine"), ClaimRequest("t", "a", "prompt"))
        )
        assert claim.answered.wait(30)
    assert "one of IPv4 and IPv6" in claim.error.reason


def test_a_host_name_admits_its_addresses_and_follows_them(monkeypatch):
    """Nothing is connected to, and no name server is asked."""
    addresses, asked = ["127.0.0.2", "::1"], set()

    def look_up(name, *_, **__):
        asked.add(name)
        if not addresses:
            raise socket.gaierror
        return [(0, 0, 0, "", (each, 0)) for each in addresses]

    def admitted():
        found = []
        for host in "127.0.0.2", "::1", "127.0.0.3", "prefill.invalid", "other.invalid":
            with suppress(TransferError):
                allowed.check(host)
                found.append(host)
        return found

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    allowed = peers.AllowedPeers(["Prefill.invalid"])
    assert admitted() == ["127.0.0.2", "::1", "prefill.invalid"]
    monkeypatch.setattr("ascend_overlay.connectors.transport.peers.FRESH_SECONDS", 0)
    addresses[:] = ["127.0.0.3"]
    wait_until(lambda: admitted() == ["127.0.0.3", "prefill.invalid"], 10)
    addresses.clear()  # the name server fails
    assert admitted() == ["127.0.0.3", "prefill.invalid"]
    assert asked == {"prefill.invalid"}  # never a name that a request chose


def test_by_default_peers_are_loopback_and_the_own_subnet(monkeypatch):
    """Nothing is connected to."""
    card = SimpleNamespace(address="192.0.2.9", netmask="255.255.255.128")
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": [card]})
    allowed = peers.AllowedPeers(peers.default_peers.__wrapped__("192.0.2.9"))
    for host in "127.0.0.7", "::1", "LocalHost", "192.0.2.127":
        allowed.check(host)
    for host in "192.0.2.128", "0.0.0.0", "::ffff:192.0.2.200", "2130706433", "a.invalid":
        with pytest.raises(TransferError, match="allowed_peers"):
            allowed.check(host)


@pytest.mark.parametrize("entry", ["127.0.0.1:80", "127.0.0", "*", "127.0.0.0/33", ""])
def test_a_mistake_among_the_allowed_peers_is_named(entry):
    with pytest.raises(OverlayError, match="allowed_peers holds"):
        peers.AllowedPeers([entry])


@pytest.mark.parametrize(
    "url",
    [
        "http://127.0.0.1@127.0.0.2/v1/metaserver",
        "http://127.0.0.1\\@127.0.0.2/v1/metaserver",
        "http://127.0.0.2#@127.0.0.1/v1/metaserver",
        "http://127.0.0.1/v1/metaserver/../../shutdown",
        "http://127.0.0.1/reset_prefix_cache?/v1/metaserver",
        "http://127.0.0.1/v1/metaserver\n",
        "file://127.0.0.1/v1/metaserver",
        "http://127.0.0.2/v1/metaserver",
    ],
)
def test_a_metaserver_url_cannot_lead_elsewhere(url):
    extra = {"allowed_peers": ["127.0.0.1"]}
    reader = ParamsReader(
        SimpleNamespace(kv_connector=PUSH, kv_connector_extra_config=extra, is_kv_consumer=True)
    )
    asked = {"do_remote_prefill": True, "metaserver": "http://127.0.0.1:80/v1/metaserver?call=1"}
    assert reader.read(asked, 8)
    with pytest.raises(TransferError):
        reader.read(asked | {"metaserver": url}, 8)
