"""The pool is a cache: none of its faults changes a token or stops a server."""

import signal
import time
from types import SimpleNamespace

import pytest

from tests.connectors import gates
from tests.connectors.asking import at_once, cold, fresh, meanwhile, tokens, tokens_in
from tests.connectors.gates import gate
from tests.connectors.test_pool import MODES
from tests.support.deployment import POOL, connector, next_port
from tests.support.pool_client import CLIENT_SECONDS, PoolClient
from tests.support.server import wait_until

full = pytest.mark.full
LEASE_SECONDS = 1
GETS, PUTS = ("Store.get", "Store.read"), ("Store.put", "Store.write")
FIRST_CALLS = "Store.get", "Store.begin_reading"
# With several cache groups, where vLLM has no recovery of its own.
MODELS = {"layerwise": "qwen3.5", "whole": "ministral", "async": "qwen3"}


@pytest.fixture(
    scope="module", params=["layerwise", *(pytest.param(m, marks=full) for m in ("whole", "async"))]
)
def running(request, deploy, checkpoint):
    with deploy() as deployment:
        master = deployment.master(
            f"--default_kv_lease_ttl={LEASE_SECONDS * 1000}", f"--client_ttl={CLIENT_SECONDS}"
        )
        model, transfer = MODELS[request.param], connector(POOL, "both", **MODES[request.param])
        env = master.env | {"MOONCAKE_GLOBAL_SEGMENT_SIZE": "0"}
        flags = ["--block-size=128", "--num-gpu-blocks-override=24"]
        flags += ["--async-scheduling"] * (request.param != "whole")  # as on a card
        started = [
            deployment.serve(
                "cpu", checkpoint(model), transfer, *flags, env=env, prepare=gates.install
            )
            for _ in range(2)
        ]
        owner = deployment.enter_context(PoolClient(master))
        writer, reader = (server.ready() for server in started)
        yield SimpleNamespace(
            mode=request.param, master=master, owner=owner, writer=writer, reader=reader
        )


@pytest.fixture
def pool(running):
    yield running
    # It serves hits again.
    deadline, before = time.monotonic() + 60, None
    while before in (None, running.reader.loaded_tokens()):
        assert time.monotonic() < deadline
        prompt, expected = _stored(running, 129)
        before = running.reader.loaded_tokens()
        assert tokens(running.reader, prompt) == expected
    running.reader.settle()


def _stored(pool, length=600):
    """For a while after a fault, the master may still place objects in a segment that is gone."""
    for _ in range(60):
        (prompt,), before = fresh(length), _saves(pool.writer)
        expected = tokens(pool.writer, prompt)
        done, failed = (b - a for a, b in zip(before, _saves(pool.writer), strict=True))
        if done and not failed:
            return prompt, expected
        time.sleep(0.5)
    pytest.fail("the pool takes nothing")


def _saves(server):
    failures = _failures(server, "out")
    return server.metric("vllm:ascend_kv_pool_transfers_total", '"out"'), failures


def _failures(server, direction="in"):
    server.settle()
    return server.metric("vllm:ascend_kv_pool_failures_total", f'"{direction}"')


def _despite(pool, fault, *calls, after=0):
    """`fault` strikes during a load. A second request has a hit on the blocks being loaded."""
    prompt, expected = _stored(pool)
    before = _failures(pool.reader)
    with (
        gate(pool.reader, "hold", *calls, after=after) as reached,
        meanwhile(pool.reader, [prompt, prompt]) as reply,
    ):
        reached()
        fault()
    assert [choice["token_ids"] for choice in reply.result(60).json()["choices"]] == [expected] * 2
    assert _failures(pool.reader) > before
    assert tokens(pool.reader, prompt) == expected  # nothing wrong stayed in the local cache
    return prompt, expected


def _is_saved_anew(pool, prompt, expected):
    """By the reader, from what it computed after the failure and not from what failed."""
    pool.reader.settle()
    for other in fresh(*[1000] * 4):  # which push everything out of the writer's own cache
        cold(pool.writer, other, 1)
    before, failures = pool.writer.loaded_tokens(), _failures(pool.writer)
    assert tokens(pool.writer, prompt) == expected
    assert pool.writer.loaded_tokens() > before
    assert _failures(pool.writer) == failures


def test_eviction_between_lookup_and_load(pool):
    _is_saved_anew(pool, *_despite(pool, pool.owner.evict_all, *FIRST_CALLS))


def test_a_lease_that_expires_during_a_load(pool):
    def expire():
        time.sleep(2 * LEASE_SECONDS)
        pool.owner.evict_all(force=False)

    _despite(pool, expire, *GETS, after=int(pool.mode == "layerwise"))


def test_an_object_that_was_published_with_gaps(pool):
    _is_saved_anew(pool, *_despite(pool, pool.owner.blank_all, *FIRST_CALLS))


@full
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_the_owner_of_the_segment_fails(pool, how):
    _despite(pool, lambda: pool.owner.signal(how), *GETS)
    pool.owner.restart()


@full
def test_a_frozen_master(pool):
    prompt, expected = _stored(pool)
    with pool.master.frozen():
        for _ in range(3):
            with meanwhile(pool.reader, prompt) as reply:
                assert tokens_in(reply.result(30)) == expected
    assert "the master does not answer" in pool.reader.log()


@full
def test_a_master_killed_and_restarted(pool):
    _despite(pool, pool.master.kill, *FIRST_CALLS)
    prompts = fresh(*[300] * 6)
    answers = at_once(lambda prompt: tokens(pool.reader, prompt), prompts)
    assert answers == [cold(pool.writer, prompt) for prompt in prompts]
    pool.master.start()


@full
def test_a_full_pool(pool):
    before = _failures(pool.writer, "out")
    with pool.owner.filled():
        expected = tokens(pool.writer, prompt := fresh(600)[0])
        assert _failures(pool.writer, "out") > before
        assert tokens(pool.reader, prompt) == expected
    pool.owner.evict_all()


def test_preemption_with_a_save_queued(pool):
    prompts, before = fresh(*[250] * 8), pool.writer.metric("vllm:num_preemptions_total")
    with gate(pool.writer, "hold", *PUTS) as reached:
        with meanwhile(pool.writer, prompts, max_tokens=150) as reply:
            reached()
            wait_until(lambda: pool.writer.metric("vllm:num_preemptions_total") > before, 60)
    answers = [choice["token_ids"] for choice in reply.result(120).json()["choices"]]
    pool.writer.settle()
    loaded = pool.reader.loaded_tokens()
    assert [tokens(pool.reader, prompt) for prompt in prompts] == [each[:8] for each in answers]
    assert pool.reader.loaded_tokens() > loaded
    assert answers[-1] == cold(pool.reader, prompts[-1], 150)


@full
def test_a_writer_killed_between_layers(pool):
    (prompt,), before = fresh(200), pool.reader.loaded_tokens()
    with gate(pool.writer, "hold", *PUTS, after=int(pool.mode == "layerwise")) as reached:
        expected = tokens(pool.writer, prompt)
        reached()
        pool.writer.kill()
    assert tokens(pool.reader, prompt) == expected
    assert pool.reader.loaded_tokens() == before
    pool.writer.start().ready()


def test_many_requests_load_one_prefix_at_once(pool):
    prefix, _ = _stored(pool, 513)
    prompts, failures = [prefix + ending for ending in fresh(*range(1, 9))], _failures(pool.reader)
    before = pool.reader.loaded_tokens()
    choices = pool.reader.choices(
        "completions", prompt=prompts, max_tokens=8, ignore_eos=True, return_token_ids=True
    )
    assert [choice["token_ids"] for choice in choices] == [cold(pool.writer, p) for p in prompts]
    assert pool.reader.loaded_tokens() - before >= 512
    assert _failures(pool.reader) == failures


def test_a_missing_master_is_reported(deployment, checkpoint):
    env = {"MOONCAKE_MASTER": f"127.0.0.1:{next_port()}"}
    server = deployment.serve("cpu", checkpoint("qwen3"), connector(POOL, "both"), env=env)
    assert server.exit_code() == 1
    assert f"No mooncake_master answers at {env['MOONCAKE_MASTER']}" in server.log()
