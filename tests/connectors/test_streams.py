"""Transfers beside a model whose work a simulated card has not finished, with real Mooncake."""

import threading

import pytest
import torch
from vllm.config import KVTransferConfig

from ascend_overlay.connectors.base import ConnectorMetadata, WorkerContext
from ascend_overlay.connectors.cache_groups import CacheGroup
from ascend_overlay.connectors.disagg.worker import ServeBlocks, TransferBlocks
from ascend_overlay.connectors.errors import TransferError
from ascend_overlay.connectors.jobs import TransferJob, TransferSpec
from ascend_overlay.connectors.pool import worker as pool
from ascend_overlay.connectors.pool.format import formats_of
from ascend_overlay.connectors.transport import staging
from ascend_overlay.simulator import timeline
from tests.connectors.asking import at_once
from tests.support.deployment import POOL, PULL, PUSH, connector
from tests.support.server import wait_until
from tests.support.tagged_caches import Whole, empty_worker
from tests.support.worker_pair import lone_worker, routes_to

SHARD = [Whole(f"layers.{n}", 0, 4, [(2, 64)]).share(0, 1) for n in range(3)]
LAYERS = [tensor.layer for tensor in SHARD]
GROUP = CacheGroup(4, None, False)
SOURCES, TARGETS = [5, 1], [3, 6]
WAYS = [PULL, PUSH, "pool", "layerwise pool"]


class _End:
    """A connector's worker, and a model that fills its layers' blocks with their numbers."""

    def __init__(self, device, make_worker):
        self.caches, copier = empty_worker(device, SHARD, 8)
        self.worker = make_worker(copier)

    def step(self, *commands, computes=False):
        self.worker.begin_step(ConnectorMetadata(list(commands)))
        for number, layer in enumerate(LAYERS * computes, 1):
            for block in SOURCES:
                self.caches[layer][0][block].fill_(number)
            self.worker.after_layer(layer)
        self.worker.end_step()

    def queue_last_owners_writes(self):
        for (blocks,) in self.caches.values():
            for block in TARGETS:
                blocks[block].fill_(99)

    def error(self):
        results = []
        wait_until(lambda: results.extend(self.worker.collect_finished()) or results, 60)
        return results[0][1].error

    def targets(self):
        return [blocks.cpu()[TARGETS].unique().tolist() for (blocks,) in self.caches.values()]


def _spec(ids, waiting=None):
    return TransferSpec(0, (dict(enumerate(ids)),), waiting)


def _pull(sender, receiver):
    receiver.queue_last_owners_writes()
    sender.step(computes=True)
    sender.step(ServeBlocks(_spec(SOURCES), "lease"))
    routes = routes_to(sender.worker.endpoint, SHARD, pushes=False)
    receiver.step(TransferBlocks(_spec(TARGETS), "lease", routes))
    return receiver.error()


def _push(sender, receiver):
    receiver.queue_last_owners_writes()
    receiver.step(ServeBlocks(_spec(TARGETS), "lease"))
    routes = routes_to(receiver.worker.endpoint, SHARD, pushes=True)
    sender.step(TransferBlocks(_spec(SOURCES), "lease", routes), computes=True)
    return sender.error()


def _save_and_load(sender, receiver):
    (format,) = formats_of(str(id(sender)), "uint8", [GROUP], SHARD)
    setup = pool.Setup([[pool.FormatAssignment(format, 0, 1)]])
    hashes = {(GROUP, False): {0: "a", 1: "b"}}
    sender.step(setup, pool.Save(_spec(SOURCES), hashes), computes=True)
    sender.step(pool.CommitSave(0, is_valid=True))
    if error := sender.error():
        return error
    receiver.queue_last_owners_writes()
    receiver.step(setup, pool.Load(_spec(TARGETS, "request"), hashes))
    return receiver.error()


@pytest.fixture(scope="module")
def master(deploy):
    with deploy() as deployment:
        yield deployment.master()


@pytest.fixture
def connect(a2, master, monkeypatch):
    """Gives both ends, and the function that moves blocks between them."""
    for name, value in (master.env | {"MOONCAKE_GLOBAL_SEGMENT_SIZE": "32MB"}).items():
        monkeypatch.setenv(name, value)
    ends = []

    def start(way):
        def make_worker(role, copier):
            if way in (PULL, PUSH):
                return lone_worker(way, role, a2, copier, SHARD, staging_size="1MB")
            config = KVTransferConfig(**connector(POOL, "both", use_layerwise=way != "pool"))
            return pool.PoolWorker(config, WorkerContext(a2, copier, SHARD, 0))

        for role in "producer", "consumer":
            ends.append(_End(a2, lambda copier, role=role: make_worker(role, copier)))
        a2.synchronize()
        return *ends, {PULL: _pull, PUSH: _push}.get(way, _save_and_load)

    yield start
    at_once(lambda end: end.worker.close(), ends)
    a2.synchronize()


@pytest.mark.parametrize("way", WAYS)
def test_copies_follow_the_model_and_its_thread_never_waits(connect, monkeypatch, way):
    sender, receiver, move = connect(way)
    waiting, wait = set(), timeline.wait
    with monkeypatch.context() as patch:
        patch.setattr(timeline, "wait", lambda x: (waiting.add(threading.get_ident()), wait(x)))
        patch.setattr(timeline, "wait_for_stream", None)  # which only a pageable copy needs
        assert move(sender, receiver) is None
    assert waiting
    assert threading.get_ident() not in waiting
    assert receiver.targets() == [[1], [2], [3]]


@pytest.mark.parametrize("way", WAYS)
def test_without_their_events_copies_would_race_with_the_model(connect, monkeypatch, way):
    sender, receiver, move = connect(way)
    monkeypatch.setattr(TransferJob, "order_after", lambda *args: None)
    assert "on another stream" in move(sender, receiver).reason


def test_a_pushed_layer_does_not_wait_for_those_after_it(connect):
    sender, receiver, _ = connect(PUSH)
    routes = routes_to(receiver.worker.endpoint, SHARD, pushes=True)
    receiver.step(ServeBlocks(_spec(TARGETS), "lease"))
    sender.worker.begin_step(ConnectorMetadata([TransferBlocks(_spec(SOURCES), "lease", routes)]))
    (job,) = sender.worker._jobs.values()
    sender.caches[LAYERS[0]][0].fill_(1)
    sender.worker.after_layer(LAYERS[0])
    sender.caches[LAYERS[1]][0].fill_(2)
    second_layer = timeline.DEFAULT.clock()
    wait_until(lambda: job.nbytes, 60)
    assert not timeline.is_finished(second_layer)


def _fail_into(slots):
    with slots.slot() as slot, pytest.raises(TransferError), slots.receiving(slot):
        raise TransferError("bytes may yet come")
    return slot


def test_failures_use_up_a_bounded_amount_of_pinned_memory(a2, monkeypatch):
    monkeypatch.setattr(staging, "_MAX_RETIRED_BYTES", 3 * 4096)
    pin = empty_worker(a2, SHARD, 1)[1].allocate_pinned
    slots = staging.Staging(1, 4096, lambda address, size: 0, lambda address: 0, pin=pin)
    buffers = [_fail_into(slots).buffer for _ in range(4)]
    assert [buffer.is_pinned() for buffer in buffers] == [True, True, False, False]
    assert len({buffer.data_ptr() for buffer in buffers}) == 4


def test_a_slot_is_pageable_if_mooncake_refuses_a_pinned_one(a2):
    codes, pin = iter([-1, 0]), empty_worker(a2, SHARD, 1)[1].allocate_pinned
    slots = staging.Staging(1, 4096, lambda address, size: next(codes), lambda address: 0, pin=pin)
    with slots.slot() as slot:
        assert (slot.buffer.is_pinned(), slot.buffer.dtype) == (False, torch.uint8)
