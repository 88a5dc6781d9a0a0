"""The command's arguments, and the address at which layerwise decoders call the proxy back."""

import json
import socket
import sys

import pytest

from tests.proxy.backends import listening_socket
from tests.support.network import isolated
from tests.support.processes import BIN, ROOT, command, refusal, run, succeed

# Two subnets and an IPv6 one, on interfaces that lead nowhere.
NETWORK = """
    ip link add near type veth peer name far
    ip address add 192.0.2.1/24 dev near
    ip address add 2001:db8::1/64 dev near nodad
    ip address add 198.51.100.1/24 dev far
    ip link set near up
    ip link set far up
    exec "$@"
"""
ASK = """
import json, sys
from ascend_overlay.connectors.proxy.callbacks import callback_addresses
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.errors import OverlayError

def ask(host, decoders):
    try:
        found = callback_addresses(Address(host, 80), [f"http://{each}:1" for each in decoders])
        return " ".join(str(address) for address in found.values())
    except OverlayError as error:
        return str(error)

print(json.dumps([ask(*case) for case in json.loads(sys.argv[1])]))
"""
UNRESOLVED = "x" * 64  # too long for a name, so that no resolver is asked
CASES = [
    ("127.0.0.1", ["127.0.0.1", "localhost", "192.0.2.1", "[::1]"], " ".join(["127.0.0.1:80"] * 4)),
    ("::1", ["[::1]"], "[::1]:80"),
    ("192.0.2.1", ["192.0.2.7", UNRESOLVED], "192.0.2.1:80 192.0.2.1:80"),
    ("2001:db8::1", ["[2001:db8::7]"], "[2001:db8::1]:80"),
    (
        "0.0.0.0",
        ["127.0.0.1", "192.0.2.7", "198.51.100.7", UNRESOLVED],
        "127.0.0.1:80 192.0.2.1:80 198.51.100.1:80 192.0.2.1:80",
    ),
    ("::", ["[2001:db8::7]", "127.0.0.1"], "[2001:db8::1]:80 [::1]:80"),
    ("", ["[2001:db8::7]", "192.0.2.7"], "[2001:db8::1]:80 192.0.2.1:80"),
]
REFUSED = [
    (
        "127.0.0.1",
        ["127.0.0.1", "192.0.2.7"],
        "192.0.2.7:1 must call the proxy back, but it is not",
    ),
    ("localhost", ["192.0.2.7"], "not on this host"),
    ("::1", ["[2001:db8::7]"], "not on this host"),
    ("127.0.0.1", [UNRESOLVED], "not on this host"),
    ("0.0.0.0", ["[2001:db8::7]"], ":: for IPv6"),
    ("::", ["192.0.2.7"], "0.0.0.0 for IPv4"),
    (
        "0.0.0.0",
        ["192.0.2.7", "203.0.113.7"],
        "203.0.113.7:1 must call the proxy back, but no route",
    ),
    ("fe80::1%near", ["[::1]"], "link-local"),
    (UNRESOLVED, ["127.0.0.1"], "does not resolve"),
]


def _in_own_network(*words):
    return isolated("sh", "-ec", f"PATH=$PATH:/usr/sbin:/sbin{NETWORK}", "sh", *words)


def test_each_decoder_gets_an_address_that_it_can_reach_or_start_up_says_why_not():
    asked = json.dumps([(host, decoders) for host, decoders, _ in CASES + REFUSED])
    found = json.loads(succeed(*_in_own_network(sys.executable, "-c", ASK, asked), cwd=ROOT))
    assert found[: len(CASES)] == [expected for *_, expected in CASES]
    for message, (*_, expected) in zip(found[len(CASES) :], REFUSED, strict=True):
        assert expected in message


def test_the_default_host_is_refused_with_a_remote_layerwise_decoder():
    servers = "--prefill=192.0.2.6:8100", "--decode=192.0.2.7:8200"
    proxy = "timeout", "20", BIN / "ascend-overlay", "proxy", "--layerwise", *servers
    assert "Give --host" in refusal(run(*isolated(*proxy), cwd=ROOT))


def test_wrong_usage():
    servers = "--prefill=http://127.0.0.1:9", "--decode=127.0.0.1:9/v1/"
    for wrong in servers[:1], (*servers, "--port=0"), (*servers, "--decode=ftp://127.0.0.1"):
        assert command("proxy", *wrong).returncode == 2
    assert "http://[fd00::1]:8100" in command("proxy", *servers, "--decode=::1:8100").stderr


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]"])
def test_a_port_in_use_is_named(host):
    with listening_socket(host.strip("[]")) as taken, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        port, server = taken.getsockname()[1], f"127.0.0.1:{closed.getsockname()[1]}"
        flags = f"--prefill={server}", f"--decode={server}", f"--host={host}", f"--port={port}"
        assert f"{host}:{port}: " in refusal(command("proxy", "--layerwise", *flags))
