"""Each fault ends in the right tokens or a clear error, with engines alive and every block free.

The waits of 30 s are the product's promise, not a timing.
"""

import os
import signal
import socket
import time
from contextlib import ExitStack

import pytest

from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import ClaimRelease, ClaimReplies, LeaseUpdate
from ascend_overlay.connectors.transport.rpc import ConnectionPool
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
from tests.connectors.pairs import UNCLAIMED_SECONDS, full, prefilled, pull_only
from tests.support.deployment import POOL, PULL, PUSH, connector
from tests.support.pool_client import PoolClient
from tests.support.server import wait_until

MOVES = "TransferChannel.read", "TransferChannel.write"


@pytest.fixture(params=[PULL, PUSH])
def running(request, pair_of):
    return pair_of(request.param)


def _held(server):
    return server.metric("vllm:ascend_kv_transfer_blocks_held")


def test_both_servers_report_a_transfer_in_their_metrics(pair):
    def totals():
        for server in pair.prefiller, pair.decoder:
            server.settle()
        return [
            server.metric(f"vllm:ascend_kv_transfer_{name}_total", f'direction="{direction}"')
            for server, direction in ((pair.prefiller, "out"), (pair.decoder, "in"))
            for name in ("bytes", "seconds")
        ]

    before = totals()
    tokens(pair.proxy, *fresh(33))
    sent, sending, received, receiving = (b - a for a, b in zip(before, totals(), strict=True))
    # Two blocks of 16 tokens, in K and V of two layers, with two heads of 128 float32 values.
    assert sent == received == 2 * 16 * 2 * 2 * 2 * 128 * 4
    assert min(sending, receiving) > 0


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


@full
@pytest.mark.parametrize("load", [0, 24])
def test_a_frozen_prefiller_gets_its_blocks_back(deployment, checkpoint, load):
    """It has a pair of its own, where unclaimed blocks would wait for the default 480 s."""
    prefiller, decoder, proxy = deployment.pair(PULL, "cpu", checkpoint("qwen3"))
    tokens(proxy, *fresh(50))
    offers = [(prompt, prefilled(prefiller, prompt)) for prompt in fresh(100, 100)]
    with ExitStack() as stack:
        for prompt in fresh(*[300] * load):
            stack.enter_context(meanwhile(proxy, prompt))
        time.sleep(0.1)
        with prefiller.frozen():
            replies = []
            # The second claim waits behind the first, and fails without having been sent.
            for prompt, offer in offers:
                asked = meanwhile(decoder, prompt, kv_transfer_params=offer)
                replies.append(stack.enter_context(asked))
                time.sleep(7)
    assert all("has not answered" in error_in(reply.result(30)) for reply in replies)
    prefiller.settle()


def test_a_prefiller_killed_and_restarted_on_the_same_ports(pair):
    during, before = fresh(500, 100)
    stale = prefilled(pair.prefiller, before) if pair.name == PULL else None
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
    with (
        gate(peer, "hold", "BlockCopier.gather", "BlockCopier.scatter") as reached,
        ExitStack() as stack,
    ):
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
            issuer, params = pair.prefiller, prefilled(pair.prefiller, prompt)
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
    used, waiting = (prefilled(pair.prefiller, prompt) for prompt in (first, second))
    expected = [cold(pair.decoder, prompt) for prompt in (first, second)]
    for _ in range(2):  # the second time, the lease is already used
        assert tokens(pair.decoder, first, kv_transfer_params=used) == expected[0]
    connections = ConnectionPool()
    with connections.connection(Address(used["remote_host"], used["remote_port"])) as connection:
        late = ClaimRelease(used["remote_request_id"], "late", None)
        connection.ask(
            LeaseUpdate([], [late, late, ClaimRelease("unknown", "late", None)]), ClaimReplies
        )
    connections.close()
    wait_until(lambda: _held(pair.prefiller) == 7, 30)
    assert tokens(pair.decoder, second, kv_transfer_params=waiting) == expected[1]


@pull_only
def test_another_prompts_blocks_are_never_taken(pair):
    ours, theirs = fresh(100, 100)
    params = prefilled(pair.prefiller, theirs)
    forged = params | {"prompt": (own := prefilled(pair.prefiller, ours))["prompt"]}
    reply = pair.decoder.post("completions", prompt=ours, kv_transfer_params=forged)
    assert "for another prompt" in error_in(reply)
    assert tokens(pair.decoder, theirs, kv_transfer_params=own) == cold(pair.decoder, theirs)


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
    flags = "--no-enable-prefix-caching", "--async-scheduling"
    prefiller = deployment.serve("cpu", model, transfer, *flags, **options)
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
