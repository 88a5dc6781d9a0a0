"""A thousand requests with random aborts leave blocks, threads, descriptors and memory level."""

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
from tests.support.deployment import PULL, PUSH
from tests.support.models import random_prompts

WARM_UP, REQUESTS = 200, 1000


def _list_threads_after_shutdown():
    from ascend_overlay.connectors.base import OverlayConnector

    shutdown = OverlayConnector.shutdown

    def listing(connector):
        shutdown(connector)
        names = [thread.name for thread in threading.enumerate() if thread.name.startswith("kv-")]
        Path("threads").write_text(str(names))

    OverlayConnector.shutdown = listing


def _levels(servers, proxy):

    for server in servers:
        server.settle()
    time.sleep(11)  # until idle connections have closed
    families = [server.family() for server in servers] + [[psutil.Process(proxy.process.pid)]]
    return [
        {
            "threads": sum(each.num_threads() for each in family),
            "descriptors": sum(each.num_fds() for each in family),
            "MiB": sum(each.memory_info().rss for each in family) // 2**20,
        }
        for family in families
    ]


@pytest.mark.soak
@pytest.mark.parametrize("name", [PULL, PUSH])
def test_everything_stays_level(deployment, checkpoint, name):
    *servers, proxy = deployment.pair(
        name,
        "cpu",
        checkpoint("llama"),
        "--kv-cache-memory-bytes=4M",
        "--shutdown-timeout=60",  # by default vLLM kills its engine at once
        # oneDNN would otherwise keep a kernel for each of a thousand batch sizes.
        env={"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"},
        prepare=_list_threads_after_shutdown,
    )

    def ask(seed):
        chance = random.Random(seed)
        (prompt,) = random_prompts([chance.randint(2, 300)], seed)
        if chance.random() < 0.4:
            with abandoned(proxy, prompt, max_tokens=40, stream=chance.random() < 0.5):
                time.sleep(chance.expovariate(10))
        else:
            answer = tokens(proxy, prompt, 3)
            assert seed % 10 or answer == cold(servers[1], prompt, 3)

    tokens(proxy, [20, 21])
    with ThreadPoolExecutor(12) as clients:
        list(clients.map(ask, range(WARM_UP)))
        before = _levels(servers, proxy)
        list(clients.map(ask, range(WARM_UP, WARM_UP + REQUESTS)))
        after = _levels(servers, proxy)
    print(name, "before", before, "after", after)
    for earlier, later in zip(before, after, strict=True):
        # Pools of threads and of connections may reach their fixed sizes late.
        assert later["threads"] <= earlier["threads"] + 4
        assert later["descriptors"] <= earlier["descriptors"] + 8
        assert later["MiB"] <= earlier["MiB"] * 1.03 + 2
    for server in servers:
        assert "Traceback" not in server.log().partition("Application startup complete")[2]
        os.kill(server.pid, signal.SIGTERM)
        assert server.exit_code() == 0
        assert (server.folder / "threads").read_text() == "[]"
