"""Each of vLLM's ways to launch a mixture of experts' engines, and what the loss of one does.

They are beside the connectors' tests, as vLLM's stores listen on every interface too.
"""

import os
import re
import signal
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest
import requests

from ascend_overlay.devices.cpu.memory import host_memory
from ascend_overlay.settings import PEER_TIMEOUT
from tests.connectors.asking import at_once, fresh, meanwhile
from tests.support import metrics
from tests.support.agreement import assert_agrees
from tests.support.deployment import next_port
from tests.support.hosts import two_hosts
from tests.support.server import Server, wait_until

full = pytest.mark.full
TIMEOUT = 3
# The documented time is 5 s more than the timeout. The rest is for a busy machine, and is far
# below the 300 s after which vLLM itself would give up.
GIVE_UP_SECONDS = TIMEOUT + 30
# So that /health answers, where the server would exit.
ENV = {PEER_TIMEOUT: str(TIMEOUT), "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH": "1"}
CARDS = "ASCEND_RT_VISIBLE_DEVICES"
ONE_API_SERVER = "--api-server-count=1"


@pytest.fixture
def model(checkpoint):
    return checkpoint("qwen3-moe")


@pytest.fixture
def launch(deployment, model):
    """Return a function that starts one of a deployment's servers."""
    shared = f"--data-parallel-rpc-port={next_port()}", "--enforce-eager"

    def start(*flags, device="cpu", env=None, host=None):
        env, prepare = ENV | (env or {}) | (host.env if host else {}), partial(_prepare, host)
        return deployment.serve(device, model, None, *shared, *flags, env=env, prepare=prepare)

    return start


def _prepare(host):
    if host:
        host.enter()
    # Through this descriptor, a forked child's SIGTERM would stop its API server too.
    os.register_at_fork(after_in_child=partial(signal.set_wakeup_fd, -1))


def _assert_all_engines_serve(model, servers, engines, exact=True):
    """Ask all servers at once, and then one alone, whose peers take dummy steps."""
    asked = [(server, prompt) for server in servers for prompt in fresh(3, 40, 300, 17)]
    answers = at_once(lambda pair: pair[0].answer(pair[1], 12), asked)
    assert_agrees(model, [*answers, servers[-1].answer(*fresh(20), 8)], exact)
    served = [n for server in servers for n in server.metrics("vllm:generation_tokens_total")]
    assert len(served) == engines
    assert min(served) > 0
    for server in servers:
        own = len(server.metrics("vllm:generation_tokens_total"))
        steps = metrics.read(metrics.STEPS, "engine", server=server, phase="decode")
        assert len(+steps) == own
        assert metrics.read("kernel_info", "engine", server=server).keys() == steps.keys()


def _process(server, title):
    (found,) = [each for each in server.family() if title in " ".join(each.cmdline())]
    return found


def _health(server):
    with suppress(requests.ConnectionError):
        return requests.get(f"{server.url}/health", timeout=10).status_code
    return None


def _assert_fails(server, fault, is_busy):
    """Make a `fault`, after which any request of `server` must fail, and so must its /health."""
    if is_busy:
        with meanwhile(server, *fresh(5), max_tokens=1000) as reply:
            wait_until(lambda: server.metric("vllm:num_requests_running"), 30)
            fault()
            began = time.monotonic()
            assert reply.result(GIVE_UP_SECONDS).status_code == 500
    else:
        fault()
        began = time.monotonic()
    wait_until(lambda: _health(server) == 503, GIVE_UP_SECONDS)
    print(f"The server said so after {time.monotonic() - began:.1f} s.")


def _wait_for_no_engines(*servers):
    def are_gone():
        with suppress(psutil.NoSuchProcess):
            titles = (" ".join(each.cmdline()) for server in servers for each in server.family())
            return not any(re.search("EngineCore|Worker", title) for title in titles)
        return False

    wait_until(are_gone, GIVE_UP_SECONDS)


def _memory_shares(server):
    """Return into how many parts each of the server's workers has divided the host's memory."""
    found = re.findall(r"KV cache: [\d.]+ GiB of ([\d.]+) GiB", server.log())
    return [round(host_memory().total / 2**30 / float(each)) for each in found]


def _cards(server):
    """Return the card of each engine's worker, by the engine's rank."""
    log = server.log()
    cards = dict(re.findall(r"pid=(\d+)\).*Worker 0 runs on npu:(\d)", log))
    ranks = re.findall(r"pid=(\d+)\).*is assigned as DP rank (\d)", log)
    return {int(rank): int(cards[pid]) for pid, rank in ranks}


def test_two_hosts_serve_until_their_cable_is_pulled(launch, model):
    with two_hosts() as (first, second):
        flags = "-dp=2", "-dpl=1", f"--data-parallel-address={first.address}", "-ep"
        head = launch(*flags, ONE_API_SERVER, host=first)
        headless = launch(*flags, "--headless", "-dpr=1", host=second)
        with first.entered():
            _assert_all_engines_serve(model, [head.ready()], engines=2)
            _assert_fails(head, second.unplug, is_busy=True)
        assert "engine 1 has ended, or has been silent for 3 s" in head.log()
        wait_until(lambda: "engine 0 has ended" in headless.log(), GIVE_UP_SECONDS)


def _external(launch, *flags, **options):
    started = [launch("-dp=2", f"--data-parallel-rank={n}", *flags, **options) for n in range(2)]
    return [server.ready() for server in started]


@full
def test_external_load_balancing_and_an_engine_that_freezes_while_idle(launch, model):
    first, second = servers = _external(launch)
    _assert_all_engines_serve(model, servers, engines=2)
    assert _memory_shares(first) == _memory_shares(second) == [2]
    time.sleep(TIMEOUT + 2)
    assert [_health(server) for server in servers] == [200, 200]  # idleness is not silence
    _assert_fails(first, _process(second, "EngineCore").suspend, is_busy=False)
    wait_until(lambda: _health(second) == 503, GIVE_UP_SECONDS)


@full
@pytest.mark.parametrize(
    ("rank", "title", "number", "is_busy"),
    [
        pytest.param(0, "EngineCore", signal.SIGSTOP, True, id="frozen-first-engine"),
        pytest.param(1, "Worker", signal.SIGSTOP, True, id="frozen-worker"),
        pytest.param(0, "EngineCore", signal.SIGKILL, True, id="killed-first-engine"),
        pytest.param(1, "EngineCore", signal.SIGKILL, False, id="killed-while-idle"),
    ],
)
def test_every_server_reports_a_lost_process(launch, rank, title, number, is_busy):
    servers = _external(launch, "--async-scheduling")
    fault = partial(_process(servers[rank], title).send_signal, number)
    _assert_fails(servers[1 - rank], fault, is_busy)
    wait_until(lambda: _health(servers[rank]) == 503, GIVE_UP_SECONDS)
    _wait_for_no_engines(*servers)


@full
def test_several_api_servers_take_the_visible_cards_and_stop_cleanly(launch, model):
    server = launch("-dp=2", "-ep", "--api-server-count=2", device="sim-a2", env={CARDS: "3,5"})
    _assert_all_engines_serve(model, [server.ready()], engines=2, exact=False)
    assert _cards(server) == {0: 0, 1: 1}
    psutil.Process(server.pid).terminate()
    assert server.exit_code() == 0
    assert "has ended, or" not in server.log()


@full
def test_a_port_for_each_rank(launch, model):
    supervisor = f"--data-parallel-supervisor-port={next_port()}"
    flags = "-dp=2", "-dpl=2", "--data-parallel-multi-port-external-lb", supervisor
    first = launch(*flags, device="sim-310p", env={CARDS: "3,5"}).ready()
    second = Server(int(first.url.rpartition(":")[2]) + 1, first.model, None)
    wait_until(second.is_healthy, 60)
    _assert_all_engines_serve(model, [first, second], engines=2, exact=False)
    assert _cards(first) == {0: 0, 1: 1}
    # Its servers are in process groups of their own, so only the supervisor can end them.
    os.kill(first.pid, signal.SIGTERM)
    first.exit_code()


@full
def test_hybrid_load_balancing_on_the_cards_of_device_ids(launch, model):
    flags = "-dp=4", "-dpl=2", "-ep", "--data-parallel-hybrid-lb", ONE_API_SERVER
    started = [
        launch(*flags, f"-dpr={rank}", f"--device-ids={cards}", device="sim-a2")
        for rank, cards in ((0, "0,1"), (2, "3,2"))
    ]
    _assert_all_engines_serve(model, [each.ready() for each in started], engines=4, exact=False)
    assert [_cards(each) for each in started] == [{0: 0, 1: 1}, {2: 3, 3: 2}]


@full
def test_two_hosts_by_node_rank_with_tensor_parallelism(launch, model):
    with two_hosts() as (first, second):
        flags = "-dp=2", "-tp=2", "-ep", "--nnodes=2", f"--master-addr={first.address}"
        head = launch(*flags, ONE_API_SERVER, host=first)
        launch(*flags, "--node-rank=1", "--headless", host=second)
        with first.entered():
            _assert_all_engines_serve(model, [head.ready()], engines=2)


@full
def test_a_dense_models_engines_share_the_hosts_memory(deployment, checkpoint):
    server = deployment.serve("cpu", checkpoint("qwen3"), None, "-dp=2", ONE_API_SERVER).ready()
    assert _memory_shares(server) == [2, 2]
