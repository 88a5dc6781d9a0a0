"""Requests with random aborts leave blocks, threads, descriptors and memory level."""

import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.connectors.asking import abandoned, cold, tokens
from tests.support.deployment import POOL, PULL, PUSH, connector
from tests.support.models import random_prompts

WARM_UP, REQUESTS = 2000, 2000  # the heap takes some 1,500 to reach its largest size
SLACK_MIB = 16  # 8 KiB for each request, where one block of this model has 32
SEGMENT = 64 * 2**20  # which the warm-up fills, as its pages count only once they are written
PARTS = "prefiller", "decoder", "proxy", "master"


def _list_threads_after_shutdown():
    from ascend_overlay.connectors.base import OverlayConnector

    shutdown = OverlayConnector.shutdown

    def listing(connector):
        shutdown(connector)
        names = [thread.name for thread in threading.enumerate() if thread.name.startswith("kv-")]
        Path("threads").write_text(str(names))

    OverlayConnector.shutdown = listing


def _levels(servers, others):
    for server in servers:
        server.settle()
    time.sleep(11)  # until idle connections have closed
    families = [server.family() for server in servers] + [[psutil.Process(pid)] for pid in others]
    return [
        {
            "threads": sum(each.num_threads() for each in family),
            "descriptors": sum(each.num_fds() for each in family),
            "MiB": sum(each.memory_info().rss for each in family) // 2**20,
        }
        for family in families
    ]


def _pool_bytes(server):
    return [server.metric("vllm:ascend_kv_pool_bytes_total", way) for way in ('"in"', '"out"')]


@pytest.mark.soak
@pytest.mark.parametrize("has_pool", [False, True], ids=["alone", "pool"])
@pytest.mark.parametrize("name", [PULL, PUSH])
def test_everything_stays_level(deployment, checkpoint, name, has_pool):
    transfers, env, others = [connector(name, "producer"), connector(name, "consumer")], {}, []
    if has_pool:
        master = deployment.master()
        env, others = master.env | {"MOONCAKE_GLOBAL_SEGMENT_SIZE": str(SEGMENT)}, [master.pid]
        both = [transfers[0], connector(POOL, "producer", use_layerwise=name == PUSH)]
        transfers[0] = connector("MultiConnector", "producer", connectors=both)
    # By default vLLM kills its engine at once. A card schedules asynchronously.
    flags = "--kv-cache-memory-bytes=4M", "--shutdown-timeout=60", "--async-scheduling"
    options = {"env": env, "prepare": _list_threads_after_shutdown}
    model = checkpoint("llama")
    servers = [deployment.serve("cpu", model, each, *flags, **options) for each in transfers]
    prefiller, decoder = (server.ready() for server in servers)
    proxy = deployment.proxy(name, [prefiller], [decoder])
    others.insert(0, proxy.process.pid)

    def ask(seed):
        chance = random.Random(seed)
        # Some prompts come again once the servers' own caches have lost them.
        source = seed - 40 if seed >= 40 and chance.random() < 0.2 else seed
        (prompt,) = random_prompts([random.Random(-source).randint(2, 300)], source)
        if chance.random() < 0.4:
            with abandoned(proxy, prompt, max_tokens=40, stream=chance.random() < 0.5):
                time.sleep(chance.expovariate(10))
        else:
            answer = tokens(proxy, prompt, 3)
            assert seed % 10 or answer == cold(decoder, prompt, 3)

    tokens(proxy, [20, 21])
    with ThreadPoolExecutor(12) as clients:
        list(clients.map(ask, range(WARM_UP)))
        before, (loaded, saved) = _levels(servers, others), _pool_bytes(prefiller)
        list(clients.map(ask, range(WARM_UP, WARM_UP + REQUESTS)))
        after = _levels(servers, others)
    print(f"\n{name}{' with the pool' * has_pool}, over the last {REQUESTS:,} requests:")
    for part, earlier, later in zip(PARTS, before, after, strict=False):
        print(f"  {part}:", ", ".join(f"{earlier[n]} to {later[n]} {n}" for n in earlier))
    for earlier, later in zip(before, after, strict=True):
        # Pools of threads and of connections may reach their fixed sizes late.
        assert later["threads"] <= earlier["threads"] + 4
        assert later["descriptors"] <= earlier["descriptors"] + 8
        assert later["MiB"] <= earlier["MiB"] + SLACK_MIB
    if has_pool:
        loaded_in_all, saved_in_all = _pool_bytes(prefiller)
        assert loaded_in_all > loaded
        assert min(saved, saved_in_all - saved) > SEGMENT  # so it was full, and went on evicting
    for server in servers:
        assert "Traceback" not in server.log().partition("Application startup complete")[2]
        os.kill(server.pid, signal.SIGTERM)
        assert server.exit_code() == 0
        assert (server.folder / "threads").read_text() == "[]"
