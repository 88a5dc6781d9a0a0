"""The pool with vLLM's real cache manager and no model, on a layout like DeepSeek-V4's."""

import threading
from types import SimpleNamespace

import pytest
import torch
from vllm.config import KVTransferConfig
from vllm.v1 import kv_cache_interface as interface
from vllm.v1.core import single_type_kv_cache_manager as managers

from ascend_overlay.connectors.base import HandshakeMetadata, WorkerContext
from ascend_overlay.connectors.pool.scheduler import BACKLOG, PoolScheduler
from ascend_overlay.connectors.pool.store import Store
from ascend_overlay.connectors.pool.worker import PoolWorker
from ascend_overlay.kv_cache.allocation import LayerCache
from ascend_overlay.kv_cache.copier import BlockCopier
from ascend_overlay.patches.cache_probing import cache_manager, request
from ascend_overlay.version_gates.adapter import specs_of
from tests.connectors.asking import at_once
from tests.support.clock import ManualClock
from tests.support.deployment import POOL, connector
from tests.support.server import wait_until
from tests.support.tagged_caches import Whole

BLOCKS, HIT = 600, 512
# The block size, tokens for each state, window, dtype, and the widths of K and V.
LAYERS = {
    "layers.0.window": (64, 1, 128, torch.bfloat16, (448, 64)),
    "layers.1.compressed": (256, 4, None, torch.bfloat16, (448, 64)),
    "layers.1.indexer": (256, 4, None, torch.uint8, (132,)),
    "layers.1.compressor_state": (4, 1, 8, torch.float32, (256, 256)),
    "layers.2.compressed": (256, 128, None, torch.bfloat16, (448, 64)),
    "layers.2.compressor_state": (8, 1, 128, torch.float32, (128, 128)),
}


def _group(name, block_size, tokens_per_state, window, dtype, widths):
    page = {"block_size": block_size, "num_kv_heads": 1, "head_size": sum(widths), "dtype": dtype}
    page |= {"tokens_per_state": tokens_per_state}
    if not hasattr(interface, "KVCacheGroup"):  # before vLLM 0.35
        spec = interface.SlidingWindowMLASpec if window else interface.MLAAttentionSpec
        page |= {"sliding_window": window} if window else {}
        return interface.KVCacheGroupSpec([name], spec(**page))
    spec = interface.MLAAttentionSpec(**page)
    if window:
        layer = managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
    else:
        layer = managers.FullAttentionManager.layer_config(spec)
    return interface.KVCacheGroup.from_layers({name: layer})


class _Engine:
    def __init__(self, device, fill, **extra):
        groups = [_group(name, *sizes) for name, sizes in LAYERS.items()]
        self.caches = {}
        for group in groups:
            ((name, spec),) = specs_of(group).items()
            shapes = [(BLOCKS, spec.num_states, width) for width in LAYERS[name][4]]
            self.caches[name] = LayerCache(*(fill(shape).to(spec.dtype) for shape in shapes))
        config = SimpleNamespace(
            kv_transfer_config=KVTransferConfig(**connector(POOL, "both", **extra)),
            parallel_config=SimpleNamespace(pipeline_parallel_size=1),
            model_config=SimpleNamespace(dtype=torch.bfloat16, multimodal_config=None),
            speculative_config=None,
        )
        sizes = {"scheduler_block_size": 256, "hash_block_size": 4, "enable_caching": False}
        self.manager = cache_manager(groups, BLOCKS - 1, **sizes)
        shard = [
            Whole(name, part, blocks.shape[1], [(1, blocks[0, 0].nbytes)]).share(0, 1, group)
            for group, (name, cache) in enumerate(self.caches.items())
            for part, blocks in enumerate(cache)
        ]
        self.clock = ManualClock()
        context = WorkerContext(device, BlockCopier(device, self.caches), shard, 0)
        self.worker = PoolWorker(config.kv_transfer_config, context, self.clock)
        self.scheduler = PoolScheduler(
            config, self.manager, [HandshakeMetadata(shard, "model")], self.clock
        )

    def begin(self, asked, tokens, hit=0, others=()):
        """A step in which they are new."""
        new = []
        for each in *others, asked:
            self.manager.allocate_slots(each, tokens, num_external_computed_tokens=hit)
            self.scheduler.allocated(each, hit)
            each.num_computed_tokens = hit
            self.tables = tables = self.manager.get_block_ids(each.request_id)
            new.append(
                SimpleNamespace(req_id=each.request_id, num_computed_tokens=hit, block_ids=tables)
            )
        self._step(new, {each.req_id: tokens for each in new})
        for each in *others, asked:
            each.num_computed_tokens += tokens

    def offer(self, asked):
        self.scheduler.add(asked)
        wait_until(lambda: self.scheduler.get_num_new_matched_tokens(asked, 0)[0] is not None, 30)
        return self.scheduler.get_num_new_matched_tokens(asked, 0)[0]

    def compute(self, layers=LAYERS):
        for layer in layers:
            self.worker.before_layer(layer)
            self.worker.after_layer(layer)

    def is_idle(self):
        self.worker.end_step()
        self.scheduler.pinned_blocks.add_results(
            result for _, result in self.worker.collect_finished()
        )
        self._step([], {})
        return not len(self.scheduler.pinned_blocks)

    def _step(self, new, tokens):
        step = SimpleNamespace(scheduled_new_reqs=new, num_scheduled_tokens=tokens)
        self.worker.begin_step(self.scheduler.build_connector_meta(step))


@pytest.fixture
def start(deployment, cpu, monkeypatch):
    for name, value in deployment.master().env.items():
        monkeypatch.setenv(name, value)
    threads = set(threading.enumerate())
    halves = []

    def start_engine(fill, **extra):
        engine = _Engine(cpu, fill, **extra)
        halves.extend((engine.worker, engine.scheduler))
        return engine

    yield start_engine
    at_once(lambda half: half.close(), halves)  # Mooncake takes a second to close each
    deployment.close()
    assert set(threading.enumerate()) <= threads  # closing has joined every one


def _random(shape):
    return torch.rand(shape) * 200 + 1


def _written(start, **extra):
    writer, asked = start(_random, **extra), request("first", 800)
    assert writer.offer(asked) == 0
    writer.begin(asked, 800)
    writer.compute()
    return writer


@pytest.mark.parametrize(
    ("saves", "loads"), [(False, True), (True, False)], ids=["whole", "layerwise"]
)
def test_the_round_trip_is_byte_for_byte(start, saves, loads):
    writer = _written(start, use_layerwise=saves)
    wait_until(writer.is_idle, 60)
    reader, asked = start(torch.zeros, use_layerwise=loads), request("second", 700)
    twin = request("third", 700)  # which loads the same keys in the same step
    assert reader.offer(asked) == reader.offer(twin) == HIT  # the end of no prompt
    reader.begin(asked, 1, HIT, [twin])
    reader.compute()
    for group, (name, (size, _, window, *_)) in enumerate(LAYERS.items()):
        reachable = range((HIT - (window - 1)) // size if window else 0, HIT // size)
        sources, targets = ([each.tables[group][p] for p in reachable] for each in (writer, reader))
        for source, target in zip(writer.caches[name], reader.caches[name], strict=True):
            assert torch.equal(source[sources], target[targets]), name
            assert target.flatten(1).any(1).sum() == 2 * len(reachable), name


def test_a_hit_counts_only_where_every_group_can_serve_it(start):
    writer = _written(start)
    wait_until(writer.is_idle, 60)
    assert writer.offer(request("all", 800)) == 768
    client = writer.worker._store._client
    last = writer.scheduler._entries["all"].hashes[768]
    assert client.remove_by_regex(f".*:window8:4:{last}", True) == 1
    assert writer.offer(request("less", 800)) == 512


def test_the_next_layer_loads_before_the_current_one_ends(start, monkeypatch):
    wait_until(_written(start).is_idle, 60)
    reader, asked = start(torch.zeros, use_layerwise=True), request("second", 700)
    go_on, reads, read = threading.Event(), [], Store.read

    def held_read(*args):
        reads.append(args)
        assert len(reads) == 1 or go_on.wait(60)
        read(*args)

    monkeypatch.setattr(Store, "read", held_read)
    reader.begin(asked, 1, reader.offer(asked))
    reader.worker.before_layer("layers.0.window")  # which has not waited for the others
    assert reader.caches["layers.0.window"][0].any()
    assert not reader.caches["layers.1.compressed"][0].any()
    go_on.set()
    wait_until(reader.caches["layers.1.compressed"][0].any, 60)  # with no further hook called
    assert not reader.worker.invalid_blocks


@pytest.mark.parametrize("fault", ["write", "preemption"])
def test_an_object_is_revoked_on_any_error(start, monkeypatch, fault):
    writes, write = [], Store.write

    def failing_write(store, keys, places, nbytes, offset):
        writes.append(keys)
        write(
            store, keys, places, nbytes, 2**40 if fault == "write" and len(writes) == 3 else offset
        )

    monkeypatch.setattr(Store, "write", failing_write)
    writer = _written(start, use_layerwise=True)
    wait_until(lambda: len(writes) >= 3, 60)
    assert writer.offer(request("early", 800)) == 0
    writer.scheduler._entries["first"].request.num_preemptions += fault == "preemption"
    wait_until(writer.is_idle, 60)
    assert writer.offer(request("late", 800)) == 0
    store = writer.worker._store
    wait_until(lambda: store.begin_writing(writes[0], 8) == writes[0], 30)  # nobody holds them


def test_the_backlog_is_bounded_and_its_blocks_are_not_reused(start, monkeypatch):
    go_on, write = threading.Event(), Store.write
    monkeypatch.setattr(Store, "write", lambda *args: go_on.wait(60) and write(*args))
    writer = start(_random, use_layerwise=True)
    free = writer.manager.block_pool.get_num_free_blocks
    for number in range(BACKLOG + 3):
        asked = request(str(number), 256)
        asked.cache_salt = str(number)
        writer.scheduler.add(asked)
        writer.begin(asked, 256)
        writer.compute()
        writer.worker.end_step()
        writer.manager.free(asked)
    # Two of the window, one of each of three full groups, and 2 and 16 of the states.
    assert (len(writer.scheduler.pinned_blocks), free()) == (8, BLOCKS - 1 - 8 * 23)
    go_on.set()
    wait_until(writer.is_idle, 60)
    assert free() == BLOCKS - 1


def test_a_silent_master_holds_back_no_step_and_no_request_for_long(start, monkeypatch):
    go_on = threading.Event()
    monkeypatch.setattr(Store, "has", lambda store, keys: go_on.wait(60) and [True] * len(keys))
    engine = start(torch.zeros)
    first, second, third = (request(name, 700) for name in "123")
    for each in first, second, third:
        engine.scheduler.add(each)

    def matched_at(seconds, asked):
        engine.clock.seconds = seconds
        return engine.scheduler.get_num_new_matched_tokens(asked, 0)[0]

    assert [matched_at(seconds, first) for seconds in (0, 1, 1.5)] == [None, None, 0]
    assert matched_at(4, second) == 0  # the pool is left alone for 3 s
    assert matched_at(4.5, third) is None
    go_on.set()


def test_a_save_that_hangs_frees_its_blocks_after_20_seconds(start, monkeypatch):
    go_on, put = threading.Event(), Store.put
    monkeypatch.setattr(Store, "put", lambda *args: go_on.wait(60) and put(*args))
    writer = _written(start)
    assert not writer.is_idle()  # this step commits the save
    writer.clock.seconds = 20
    assert not writer.is_idle()
    assert not writer.is_idle()
    writer.clock.seconds = 21
    wait_until(writer.is_idle, 30)
    assert writer.scheduler.pinned_blocks.take_stats().data["failures_out"] == 1
    go_on.set()


def test_a_stalled_load_fails_and_so_does_the_next_at_once(start, monkeypatch):
    wait_until(_written(start).is_idle, 60)
    go_on, reader = threading.Event(), start(torch.zeros)
    stall = threading.Event()

    def stalled_get(*args):
        stall.wait(60)
        reader.clock.seconds += 6
        go_on.wait(60)

    monkeypatch.setattr(Store, "get", stalled_get)
    for name in "first", "second":
        reader.begin(asked := request(name, 700), 1, reader.offer(asked))
        assert reader.worker._batch.has_failed == (name == "second")
        stall.set()
        reader.compute()
        reader.worker.end_step()
        assert reader.worker.invalid_blocks >= set(reader.tables[1])
    assert reader.is_idle()
    assert reader.offer(request("third", 700)) == 0  # the scheduler has backed off
    go_on.set()
