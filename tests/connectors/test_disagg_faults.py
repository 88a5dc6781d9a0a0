"""Each fault ends in the right tokens or a clear error, with engines alive and every block free.

The waits of 30 s are the product's promise, not a timing.
"""

import json
import os
import signal
import socket
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.dialer import Dialer
from ascend_overlay.connectors.transport.messages import Release, Update, Verdicts
from tests.connectors import gates
from tests.connectors.asking import (
    abandoned,
    at_once,
    cold,
    error_in,
    fresh,
    meanwhile,
    tokens,
    tokens_in,
)
from tests.connectors.gates import gate
from tests.support.deployment import POOL, PULL, PUSH, connector, next_port
from tests.support.pool_client import PoolClient
from tests.support.processes import BIN
from tests.support.server import wait_until

full = pytest.mark.full
UNCLAIMED_SECONDS = 20
MOVES = "Lane.read", "Lane.write"
FOR_PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


@pytest.fixture(scope="module", params=[PULL, pytest.param(PUSH, marks=full)])
def running(request, deploy, checkpoint):
    options = {
        "extra": {"staging_size": "1MB", "allowed_peers": "127.0.0.1, localhost"},
        "env": {"VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(UNCLAIMED_SECONDS)},
        "prepare": gates.install,
    }
    with deploy() as deployment:
        name, model = request.param, checkpoint("qwen3")
        prefiller, decoder, proxy = deployment.pair(
            name, "cpu", model, "--num-gpu-blocks-override=70", **options
        )
        mover = decoder if name == PULL else prefiller
        yield SimpleNamespace(
            name=name,
            deployment=deployment,
            prefiller=prefiller,
            decoder=decoder,
            proxy=proxy,
            mover=mover,
        )


@pytest.fixture
def pair(running):
    yield running
    for server in running.prefiller, running.decoder:
        server.settle()
    wait_until(running.proxy.is_healthy, 30)
    (prompt,), before = fresh(100), running.decoder.loaded_tokens()
    assert tokens(running.proxy, prompt) == cold(running.decoder, prompt)
    assert running.decoder.loaded_tokens() - before == 99


pull_only = pytest.mark.parametrize("running", [PULL], indirect=True)


def _prefilled(prefiller, prompt):
    reply = prefiller.post(
        "completions", prompt=prompt, max_tokens=1, kv_transfer_params=FOR_PREFILL
    )
    return reply.json()["kv_transfer_params"]


def _held(server):
    return server.metric("vllm:ascend_kv_transfer_blocks_held")


def test_a_transfer_that_fails_halfway(pair):
    (prompt,) = fresh(500)
    failures = pair.decoder.metric("vllm:ascend_kv_transfer_failures_total")
    with gate(pair.mover, "spoil", *MOVES, after=5), meanwhile(pair.proxy, prompt) as reply:
        assert "Mooncake could not" in error_in(reply.result(30))
    pair.decoder.settle()
    assert pair.decoder.metric("vllm:ascend_kv_transfer_failures_total") == failures + 1
    assert tokens(pair.decoder, prompt) == cold(pair.decoder, prompt)  # nothing bad was cached


def test_an_abort_during_a_transfer_frees_blocks_that_late_bytes_then_miss(pair):
    doomed, successor = fresh(900, 900)
    expected = cold(pair.decoder, successor)
    with gate(pair.mover, "hold", *MOVES, after=5) as reached:
        with abandoned(pair.proxy, doomed, max_tokens=8):
            reached()
        pair.decoder.settle()
        assert tokens(pair.decoder, successor) == expected  # which takes the same blocks
    time.sleep(0.5)  # for the held transfers to go on
    assert tokens(pair.decoder, successor) == expected


def test_preemption_during_transfers(pair):
    servers, prompts = (pair.prefiller, pair.decoder), fresh(*[120] * 6, *[300] * 6)
    before = [server.metric("vllm:num_preemptions_total") for server in servers]
    # The prefiller is crowded by requests of its own.
    work = [(pair.prefiller, p) for p in prompts[:6]] + [(pair.proxy, p) for p in prompts]
    answers = at_once(lambda job: tokens(*job, 90), work)
    assert answers[6:] == at_once(lambda prompt: cold(pair.decoder, prompt, 90), prompts)
    for server, count in zip(servers, before, strict=True):
        assert server.metric("vllm:num_preemptions_total") > count


@full
def test_a_frozen_prefiller(pair):
    with (
        gate(pair.mover, "hold", *MOVES, after=2) as reached,
        meanwhile(pair.proxy, *fresh(500)) as reply,
    ):
        reached()
        pair.prefiller.signal(signal.SIGSTOP)
    try:
        assert "The KV transfer failed" in error_in(reply.result(30))
        pair.decoder.settle()
        with meanwhile(pair.proxy, *fresh(50)) as another:
            assert pair.prefiller.url in error_in(another.result(30))
    finally:
        pair.prefiller.signal(signal.SIGCONT)


def test_a_prefiller_killed_and_restarted_on_the_same_ports(pair):
    during, before = fresh(500, 100)
    stale = _prefilled(pair.prefiller, before) if pair.name == PULL else None
    with (
        gate(pair.mover, "hold", *MOVES, after=2) as reached,
        meanwhile(pair.proxy, during) as reply,
    ):
        reached()
        pair.prefiller.kill()
        assert "The KV transfer failed" in error_in(reply.result(30))
    pair.decoder.settle()
    pair.prefiller.start().ready()
    if stale:
        reply = pair.decoder.post("completions", prompt=before, kv_transfer_params=stale)
        assert "knows no such remote_request_id" in error_in(reply)


@full
def test_a_killed_decoder(pair):
    with (
        gate(pair.mover, "hold", *MOVES, after=2) as reached,
        meanwhile(pair.proxy, *fresh(500)) as reply,
    ):
        reached()
        assert _held(pair.prefiller) or pair.name == PUSH
        pair.decoder.kill()
    assert "No decoder can serve" in error_in(reply.result(30))
    pair.prefiller.settle()
    pair.decoder.start().ready()


@full
def test_a_live_peers_long_step_and_queue_never_time_out(pair):
    """The transfer waits for the peer's device, and those behind it for room."""
    prompts, peer = fresh(500, 300, 300), pair.prefiller if pair.name == PULL else pair.decoder
    with gate(peer, "hold", "Mover.gather", "Mover.scatter") as reached, ExitStack() as stack:
        replies = [stack.enter_context(meanwhile(pair.proxy, prompt)) for prompt in prompts]
        reached()
        time.sleep(UNCLAIMED_SECONDS + 5)
    answers = [tokens_in(reply.result(60)) for reply in replies]
    assert answers == [cold(pair.decoder, prompt) for prompt in prompts]


@full
def test_a_request_that_is_never_claimed(pair):
    (prompt,) = fresh(100)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        if pair.name == PULL:
            issuer, params = pair.prefiller, _prefilled(pair.prefiller, prompt)
        else:
            url = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1/metaserver"
            issuer, params = pair.decoder, {"do_remote_prefill": True, "metaserver": url}
            with meanwhile(pair.decoder, prompt, kv_transfer_params=params) as reply:
                wait_until(lambda: _held(issuer), 30)
        time.sleep(UNCLAIMED_SECONDS - 3)  # longer than a claim's lease
        assert _held(issuer) == 7
        issuer.settle()
    if pair.name == PULL:
        reply = pair.decoder.post("completions", prompt=prompt, kv_transfer_params=params)
    else:
        reply = reply.result(30)
    assert "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT" in error_in(reply)


@pull_only
def test_late_and_repeated_acknowledgements_free_nothing_else(pair):
    first, second = fresh(100, 100)
    used, waiting = (_prefilled(pair.prefiller, prompt) for prompt in (first, second))
    expected = [cold(pair.decoder, prompt) for prompt in (first, second)]
    for _ in range(2):  # the second time, the ticket is spent
        assert tokens(pair.decoder, first, kv_transfer_params=used) == expected[0]
    dialer = Dialer()
    with dialer.connection(Address(used["remote_host"], used["remote_port"])) as connection:
        late = Release(used["remote_request_id"], "late", None)
        connection.ask(Update([], [late, late, Release("unknown", "late", None)]), Verdicts)
    dialer.close()
    wait_until(lambda: _held(pair.prefiller) == 7, 30)
    assert tokens(pair.decoder, second, kv_transfer_params=waiting) == expected[1]


@pull_only
def test_another_prompts_blocks_are_never_taken(pair):
    ours, theirs = fresh(100, 100)
    params = _prefilled(pair.prefiller, theirs)
    forged = params | {"prompt": (own := _prefilled(pair.prefiller, ours))["prompt"]}
    reply = pair.decoder.post("completions", prompt=ours, kv_transfer_params=forged)
    assert "for another prompt" in error_in(reply)
    assert tokens(pair.decoder, theirs, kv_transfer_params=own) == cold(pair.decoder, theirs)


def _valid_params(pair, prompt, stack):
    """As the claimant would get them, with the request that they belong to."""
    if pair.name == PULL:
        return pair.decoder, _prefilled(pair.prefiller, prompt)
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/metaserver"
    asked = {"do_remote_prefill": True, "metaserver": url}
    stack.enter_context(abandoned(pair.decoder, prompt, kv_transfer_params=asked))
    posted = stack.enter_context(stack.enter_context(listener.accept()[0]).makefile("rb"))
    headers = dict(
        line.lower().split(b": ") for line in iter(posted.readline, b"\r\n") if b": " in line
    )
    return pair.prefiller, json.loads(posted.read(int(headers[b"content-length"])))


def test_each_field_missing_or_of_the_wrong_type(pair):
    (prompt,) = fresh(40)
    expected, needed = cold(pair.decoder, prompt, 1), 0
    with ExitStack() as stack:
        server, valid = _valid_params(pair, prompt, stack)
        others = "metaserver", "transfer_id", "batch_kv_transfer_params"
        changed = [{k: v for k, v in valid.items() if k != name} for name in valid]
        changed += [valid | {name: [1.5]} for name in (*valid, *others) if name != "request_id"]
        changed += [valid | {"remote_port": port} for port in (0, 65536, "80", True)]
        changed += [valid | FOR_PREFILL | {"do_remote_prefill": True}]
        for params in changed:
            with meanwhile(server, prompt, max_tokens=1, kv_transfer_params=params) as reply:
                if (reply := reply.result(30)).ok:
                    assert server is pair.prefiller or tokens_in(reply) == expected
                else:
                    assert (reply.status_code, "kv_transfer_params" in error_in(reply)) == (
                        400,
                        True,
                    )
                    needed += 1
    assert needed == 5 + 8 + 3 + 4 + 1 - (pair.name == PUSH)
    smuggled = {"kv_transfer_params": "text"}
    assert server.post("completions", prompt=prompt, vllm_xargs=smuggled).status_code == 400


def test_no_host_outside_the_allowed_peers_is_contacted(pair):
    (prompt,) = fresh(40)
    with socket.create_server(("127.0.0.2", 0)) as outsider, ExitStack() as stack:
        host, port = outsider.getsockname()
        server, valid = _valid_params(pair, prompt, stack)
        elsewhere = valid | {"remote_host": host, "remote_port": port}
        asked = [
            (server, elsewhere),
            (server, valid | {"batch_kv_transfer_params": {"0": elsewhere}}),
        ]
        if pair.name == PUSH:
            url = f"http://{host}:{port}/v1/metaserver"
            asked.append((pair.decoder, {"do_remote_prefill": True, "metaserver": url}))
        for target, params in asked:
            reply = target.post(
                "completions", prompt=prompt, max_tokens=1, kv_transfer_params=params
            )
            assert "127.0.0.2 is not an allowed peer" in error_in(reply)
            assert "allowed_peers" in error_in(reply)
        # The proxy drops them.
        assert tokens(pair.proxy, prompt, kv_transfer_params=elsewhere) == cold(
            pair.decoder, prompt
        )
        tokens(server, prompt, 1, kv_transfer_params=valid)
        outsider.setblocking(False)
        with pytest.raises(BlockingIOError):
            outsider.accept()


def test_lists_of_prompts_several_samples_and_streams(pair):
    prompts, before = fresh(40, 70, 1), pair.decoder.loaded_tokens()
    options = {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    choices = pair.proxy.choices("completions", prompt=prompts, **options)
    assert [choice["token_ids"] for choice in choices] == [cold(pair.decoder, p) for p in prompts]
    assert pair.decoder.loaded_tokens() - before == 39 + 69
    scoring = {"logprobs": 1, "logprob_token_ids": [20], "return_tokens_as_token_ids": True}
    pair.proxy.choices("completions", prompt=fresh(30) * 2, **scoring)

    options |= {"prompt": fresh(90)[0], "n": 3, "temperature": 1, "seed": 1}
    sampled = pair.proxy.choices("completions", **options)
    assert sampled == pair.decoder.choices("completions", cache_salt="other", **options)

    (prompt,) = fresh(60)
    stream = pair.proxy.post("completions", prompt=prompt, stream=True, return_token_ids=True)
    events = [line.removeprefix(b"data: ") for line in stream.iter_lines() if line]
    assert events.pop() == b"[DONE]"
    streamed = [token for event in events for token in json.loads(event)["choices"][0]["token_ids"]]
    assert streamed[:8] == cold(pair.decoder, prompt)

    scored = pair.proxy.complete(prompt, prompt_logprobs=0, max_tokens=1)
    assert len(scored["prompt_logprobs"]) == 60


def test_a_client_that_leaves_a_stream_stops_the_decoder(pair):
    before = pair.decoder.metric("vllm:generation_tokens_total")
    with abandoned(pair.proxy, *fresh(20), stream=True, max_tokens=1000) as link:
        link.getresponse().readline()
    pair.decoder.settle()
    assert pair.decoder.metric("vllm:generation_tokens_total") - before < 1000


@pull_only
def test_behind_the_real_vllm_router(pair):
    command = [BIN / "vllm-router", "--vllm-pd-disaggregation", "--host=127.0.0.1"]
    command += [f"--prometheus-port={next_port()}", "--prometheus-host=127.0.0.1"]
    router = pair.deployment.front(command, [pair.prefiller], [pair.decoder])
    (prompt,), before = fresh(200), pair.decoder.loaded_tokens()
    assert tokens(router, prompt) == cold(pair.decoder, prompt)
    assert pair.decoder.loaded_tokens() - before == 199
    assert len(router.choices("completions", prompt=fresh(50)[0], n=3, temperature=1)) == 3


@full
def test_a_prefiller_that_does_not_fit_is_named(pair, checkpoint):
    misfit = pair.deployment.serve(
        "cpu", checkpoint("qwen3"), connector(pair.name, "producer"), "--block-size=32"
    ).ready()
    proxy = pair.deployment.proxy(pair.name, [misfit], [pair.decoder])
    message = error_in(proxy.post("completions", prompt=fresh(50)[0]))
    assert "differ in the block size of model.layers.0" in message
    if pair.name == PUSH:  # where the proxy learns of it in time
        both, (prompt,) = (
            pair.deployment.proxy(PUSH, [misfit, pair.prefiller], [pair.decoder]),
            fresh(50),
        )
        assert tokens(both, prompt) == cold(pair.decoder, prompt)
    misfit.settle()
    misfit.kill()


@full
def test_recomputing_when_asked_to_and_a_clean_shutdown(pair, checkpoint):
    transfer = connector(pair.name, "consumer") | {"kv_load_failure_policy": "recompute"}
    decoder = pair.deployment.serve("cpu", checkpoint("qwen3"), transfer, prepare=gates.install)
    proxy = pair.deployment.proxy(pair.name, [pair.prefiller], [decoder.ready()])
    (prompt,) = fresh(500)
    with gate(decoder if pair.name == PULL else pair.prefiller, "spoil", *MOVES, after=2):
        assert tokens(proxy, prompt) == cold(decoder, prompt)
    assert "The decoder computes the prompt itself" in decoder.log()
    os.kill(decoder.pid, signal.SIGTERM)
    assert decoder.exit_code() == 0


@full
@pull_only
def test_a_port_in_use_stops_start_up(pair, checkpoint):
    transfer = connector(PULL, "producer")
    with socket.create_server(("127.0.0.1", int(transfer["kv_port"]))):
        server = pair.deployment.serve("cpu", checkpoint("qwen3"), transfer)
        assert server.exit_code() == 1
    assert f"cannot listen on port {transfer['kv_port']}" in server.log()


@full
@pytest.mark.parametrize("name", [PULL, PUSH])
def test_a_failed_hybrid_transfer_is_recomputed_on_two_ranks(deployment, checkpoint, name):
    options = {"extra": {"staging_size": "1MB", "kv_load_failure_policy": "recompute"}}
    options |= {"decode": ["--tensor-parallel-size=2"], "prepare": gates.install}
    prefiller, decoder, proxy = deployment.pair(name, "cpu", checkpoint("qwen3.5"), **options)
    (prompt,) = fresh(600)
    with gate(decoder if name == PULL else prefiller, "spoil", *MOVES, after=1):
        assert tokens(proxy, prompt) == cold(decoder, prompt)
    assert "The decoder computes the prompt itself" in decoder.log()
    for server in prefiller, decoder:
        server.settle()


@full
def test_a_prefill_that_starts_over_pushes_all_again(deployment, checkpoint):
    """Its load from the pool fails, after it has pushed a layer computed from that."""
    master, model = deployment.master(), checkpoint("qwen3")
    owner = deployment.enter_context(PoolClient(master))
    both = [connector(PUSH, "producer"), connector(POOL, "producer", use_layerwise=True)]
    options = {"env": master.env | {"MOONCAKE_GLOBAL_SEGMENT_SIZE": "0"}, "prepare": gates.install}
    transfer = connector("MultiConnector", "producer", connectors=both)
    prefiller = deployment.serve("cpu", model, transfer, "--no-enable-prefix-caching", **options)
    decoder = deployment.serve("cpu", model, connector(PUSH, "consumer")).ready()
    proxy, (prompt,) = deployment.proxy(PUSH, [prefiller.ready()], [decoder]), fresh(300)
    expected = tokens(prefiller, prompt)
    prefiller.settle()
    with (
        gate(prefiller, "hold", "Store.begin_reading") as reached,
        meanwhile(proxy, prompt) as reply,
    ):
        reached()
        owner.evict_all()
    assert tokens_in(reply.result(30)) == expected
    assert (prefiller.metric("vllm:num_preemptions_total"), decoder.loaded_tokens()) == (1, 299)
