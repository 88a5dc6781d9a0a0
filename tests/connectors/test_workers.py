"""Two workers and real Mooncake, with no model: late writes, the direct path, and shutdown."""

import itertools
import logging
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from ascend_overlay.connectors.base import ConnectorMetadata
from ascend_overlay.connectors.disagg.worker import ServeBlocks, TransferBlocks
from ascend_overlay.connectors.errors import TransferError, TransferFailure
from ascend_overlay.connectors.jobs import TransferSpec
from ascend_overlay.connectors.transport import mooncake
from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.channel import TransferChannel
from ascend_overlay.simulator import counters
from tests.support.deployment import PULL, PUSH, next_port
from tests.support.processes import child
from tests.support.server import wait_until
from tests.support.tagged_caches import Whole, empty_worker
from tests.support.worker_pair import lone_worker, routes_to

SHARD = [Whole(f"layers.{n}", 0, 4, [(2, 8192)]).share(0, 1) for n in range(3)]
SOURCES, TARGETS = [5, 1, 7, 2], [3, 6, 1, 4]
ONE_SLOT = "16MB"  # a staging_size at which a whole transfer takes one slot
_numbers = itertools.count()


@pytest.fixture
def connect():
    threads = set(threading.enumerate())
    with ExitStack() as stack:

        def start(name, device, **extra):
            ends, extra = [], {"staging_size": "1MB"} | extra
            for role in "producer", "consumer":
                caches, copier = empty_worker(device, SHARD, 8)
                worker = lone_worker(name, role, device, copier, SHARD, **extra)
                stack.callback(worker.close)
                ends.append(SimpleNamespace(worker=worker, tensors=[c[0] for c in caches.values()]))
            for tensor in ends[0].tensors:
                tensor.copy_(torch.randint(1, 256, tensor.shape, dtype=torch.uint8))
            return SimpleNamespace(prefiller=ends[0], decoder=ends[1], pushes=name == PUSH)

        yield start
    assert set(threading.enumerate()) == threads  # closing has joined every one


def _begin(pair):
    number = next(_numbers)
    sides = [(pair.prefiller.worker, SOURCES), (pair.decoder.worker, TARGETS)]
    (issuer, served), (caller, shipped) = sides[::-1] if pair.pushes else sides
    spec = [TransferSpec(number, (dict(enumerate(ids)),), None) for ids in (served, shipped)]
    issuer.begin_step(ConnectorMetadata([ServeBlocks(spec[0], str(number))]))
    routes = routes_to(issuer.endpoint, SHARD, pair.pushes)
    caller.begin_step(ConnectorMetadata([TransferBlocks(spec[1], str(number), routes)]))
    return caller


def _error_of(caller):
    caller.end_step()
    returned = []
    wait_until(lambda: returned.extend(caller.collect_finished()) or returned, 60)
    return returned[0][1].error


def _arrived(pair):
    pairs = zip(pair.prefiller.tensors, pair.decoder.tensors, strict=True)
    return [torch.equal(source.cpu()[SOURCES], target.cpu()[TARGETS]) for source, target in pairs]


def test_a_layer_is_pushed_when_it_is_computed_and_not_before(connect, a2):
    caller = _begin(pair := connect(PUSH, a2))
    caller.after_layer("layers.0")
    wait_until(lambda: _arrived(pair)[0], 60)
    time.sleep(0.2)
    assert _arrived(pair) == [True, False, False]
    assert (_error_of(caller), _arrived(pair)) == (None, [True] * 3)


@pytest.mark.parametrize("kind", ["cpu", "a2"])
@pytest.mark.parametrize("name", [PULL, PUSH])
def test_bytes_that_arrive_after_a_failure_reach_no_later_transfer(
    connect, request, monkeypatch, name, kind
):
    pair, move, targets = connect(name, request.getfixturevalue(kind)), TransferChannel._move, []

    def fail(channel, verb, peer, theirs, slot, nbytes):
        targets.append(theirs if verb == "write" else slot.address)
        raise TransferError("it failed, and goes on")

    def move_and_land_late(channel, verb, peer, theirs, slot, nbytes):
        move(channel, verb, peer, theirs, slot, nbytes)
        for address in targets:
            channel._engine.write_bytes_to_buffer(address, b"late", 4)

    monkeypatch.setattr(TransferChannel, "_move", fail)
    assert _error_of(_begin(pair)) == TransferFailure("it failed, and goes on")
    time.sleep(0.2)  # for the other slots to fail
    monkeypatch.setattr(TransferChannel, "_move", move_and_land_late)
    assert (_error_of(_begin(pair)), _arrived(pair)) == (None, [True] * 3)


@pytest.mark.parametrize(("before", "during"), [(4, 0), (3, 1), (0, 1)])
@pytest.mark.parametrize("name", [PULL, PUSH])
def test_a_transfer_arrives_after_mooncakes_connections_have_broken(
    connect, cpu, monkeypatch, name, before, during
):
    """Mooncake keeps four to a peer, and closes the one on which the peer rejects an address."""
    pair = connect(name, cpu, staging_size=ONE_SLOT)
    move, rejected = TransferChannel._move, [8] * (before + during)

    def break_connections_and_move(channel, verb, peer, theirs, slot, nbytes):
        while len(rejected) > during:
            with pytest.raises(TransferError):
                move(channel, verb, peer, rejected.pop(), slot, nbytes)
        move(channel, verb, peer, rejected.pop() if rejected else theirs, slot, nbytes)

    monkeypatch.setattr(TransferChannel, "_move", break_connections_and_move)
    assert (_error_of(_begin(pair)), _arrived(pair), rejected) == (None, [True] * 3, [])


@pytest.mark.parametrize(("seconds", "attempts"), [(0, 3), (8, 1)], ids=["early", "timed-out"])
@pytest.mark.parametrize("name", [PULL, PUSH])
def test_only_an_early_failure_is_tried_again_and_into_another_slot(
    connect, cpu, monkeypatch, name, seconds, attempts
):
    pair = connect(name, cpu, staging_size=ONE_SLOT)
    move, targets = TransferChannel._move, []

    def spoil(channel, verb, peer, theirs, slot, nbytes):
        targets.append(theirs if verb == "write" else slot.address)
        move(channel, verb, peer, 8, slot, nbytes)

    times = itertools.chain([0], itertools.repeat(seconds))
    clock = SimpleNamespace(monotonic=times.__next__, sleep=time.sleep)
    monkeypatch.setattr("ascend_overlay.connectors.transport.channel.time", clock)
    monkeypatch.setattr(TransferChannel, "_move", spoil)
    assert "Mooncake could not" in _error_of(_begin(pair)).reason
    assert len(targets) == len(set(targets)) == attempts


@pytest.mark.parametrize("is_intact", [True, False], ids=["intact", "damaged"])
@pytest.mark.parametrize("name", [PULL, PUSH])
def test_the_direct_path_is_taken_only_after_its_pattern_has_arrived(
    connect, a2, monkeypatch, caplog, name, is_intact
):
    """A simulated card's addresses are the host's, so TCP can play the Ascend transport."""
    monkeypatch.setattr(mooncake, "has_ascend_transport", lambda: True)
    monkeypatch.setenv("MC_FORCE_TCP", "1")
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    pair, move = connect(name, a2, use_ascend_direct=True), TransferChannel._move

    def lose_device_bytes(channel, verb, peer, theirs, slot, nbytes):
        move(
            channel,
            verb,
            peer,
            theirs,
            slot,
            nbytes // (1 if is_intact or slot.buffer.is_cpu else 2),
        )

    monkeypatch.setattr(TransferChannel, "_move", lose_device_bytes)
    counters.reset()
    assert _error_of(_begin(pair)) is None
    through_the_host = counters.snapshot()["bytes_to_host"] >= 4 * 3 * SHARD[0].nbytes
    assert through_the_host == ("test pattern arrived damaged" in caplog.text) == (not is_intact)
    assert _arrived(pair) == [True] * 3


_engines = []


def _listen_on(port, value):
    """Mooncake draws its two ports from a range. Gives the address of four bytes."""
    while not _engines or _engines[0].get_rpc_port() != port:
        _engines.clear()
        _engines.append(mooncake.load("engine").TransferEngine())
        _engines[0].initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
    address = _engines[0].allocate_managed_buffer(4)
    _engines[0].write_bytes_to_buffer(address, bytes([value] * 4), 4)
    return address


@pytest.mark.full
def test_a_worker_that_restarts_under_mooncakes_same_name_is_reached():
    caller, port = TransferChannel("127.0.0.1", "tcp", "", 4096), next_port() + 1
    for life, lowest in (1, port - 1), (2, port):  # so that its other port changes
        ports = {"MC_MIN_RPC_PORT": str(lowest), "MC_MAX_RPC_PORT": str(lowest + 1)}
        with child(ports | {"MC_FORCE_TCP": "1"}) as peer, caller.client_staging.slot() as slot:
            name = caller.name_of(Address("127.0.0.1", port), Address("127.0.0.1", life))
            caller.read(name, peer(_listen_on, port, life), slot, 4)
            assert slot.buffer[:4].tolist() == [life] * 4
