"""Messages, tickets, and whom a server will talk to."""

import pickle
import socket
import struct
import time
from contextlib import closing, nullcontext, suppress
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from ascend_overlay.connectors.disagg import leases as lease_module
from ascend_overlay.connectors.disagg.leases import Claim, LeaseClient, LeaseTable
from ascend_overlay.connectors.disagg.params import ParamsReader
from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.connectors.transport import messages, peers, rpc
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import (
    ClaimRelease,
    ClaimRequest,
    DescribeRequest,
    Done,
    Endpoint,
    EngineDescription,
    Granted,
    LeaseUpdate,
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


def test_only_silence_times_out(listener, monkeypatch):
    monkeypatch.setattr(rpc, "SILENCE_SECONDS", 2.5)
    with closing(ConnectionPool()) as connections, socket.create_server(("127.0.0.1", 0)) as frozen:
        with connections.connection(listener.address) as own:
            assert own.ask(DescribeRequest("3"), Done) == Done()
        with (
            pytest.raises(TransferError, match="has not answered"),
            connections.connection(Address(*frozen.getsockname())) as own,
        ):
            own.ask(DescribeRequest("0"), Done)


def test_a_port_in_use_is_named(listener):
    with pytest.raises(OverlayError, match=f"port {listener.address.port} "):
        Listener(listener.address, None)


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0)
    monkeypatch.setattr(lease_module, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def _hold(leases, claim):
    return leases.update(LeaseUpdate([ClaimRequest("t", claim, "prompt")], [])).items[0]


def _release(leases, claim, error=None):
    leases.update(LeaseUpdate([], [ClaimRelease("t", claim, error)]))
    return leases.take_ended()


def test_a_ticket_lives_for_as_long_as_a_claim_is_renewed(clock):
    leases = LeaseTable(480, is_pushed=False)
    leases.issue("t", "prompt", 32)
    for clock.seconds in range(470, 2000, 10):
        assert (leases.take_ended(), _hold(leases, "a")) == ({}, Granted(32))
    clock.seconds += 16
    assert "silent" in leases.take_ended()["t"]
    assert "silent" in _hold(leases, "a").reason


def test_a_ticket_ends_with_its_last_claim_and_once():
    leases = LeaseTable(480, is_pushed=False)
    leases.issue("t", "prompt", 0)
    assert _hold(leases, "a") == _hold(leases, "b") == Granted(0)
    assert [_release(leases, claim) for claim in "aaxbb"] == [{}, {}, {}, {"t": None}, {}]


def test_only_a_claimant_can_say_that_all_was_pushed():
    leases = LeaseTable(480, is_pushed=True)
    leases.issue("t", "prompt", 0)
    assert _release(leases, "stranger") == {}  # another prefiller may still come
    leases.expect_claim("t")
    assert leases.take_ended() == {"t": "nothing was pushed"}


def test_a_ticket_that_was_given_up_early_is_never_issued():
    leases = LeaseTable(480, is_pushed=False)
    _release(leases, "proxy")
    assert not leases.issue("t", "prompt", 0)


def _claims():
    return LeaseClient(
        EngineDescription("", "", "", "", [], [], []), peers.AllowedPeers(["::/127"]), False
    )


@pytest.mark.parametrize("fault", ["frozen", "unreachable"])
def test_a_release_that_could_not_be_sent_is_sent_later(monkeypatch, fault):
    monkeypatch.setattr(rpc, "SILENCE_SECONDS", 0.2)
    leases, address = LeaseTable(480, is_pushed=False), Address("127.0.0.1", next_port())
    leases.issue("t", "prompt", 0)
    with closing(_claims()) as claims:
        with socket.create_server(address) if fault == "frozen" else nullcontext():
            claims.make(claim := Claim((address, "engine"), ClaimRequest("t", "a", "prompt")))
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
        claims.make(claim := Claim((own.address, "engine"), ClaimRequest("t", "a", "prompt")))
        assert claim.answered.wait(30)
    assert "one of IPv4 and IPv6" in claim.error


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
