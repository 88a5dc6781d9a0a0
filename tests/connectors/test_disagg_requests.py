"""What a prefill/decode pair makes of each kind of request, and of wrong transfer parameters."""

import json
import socket
from contextlib import ExitStack

import pytest
import requests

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
from tests.connectors.pairs import FOR_PREFILL, prefilled, pull_only
from tests.support.deployment import PULL, PUSH, next_port
from tests.support.processes import BIN


@pytest.fixture(params=[PULL, pytest.param(PUSH, marks=pytest.mark.full)])
def running(request, pair_of):
    return pair_of(request.param)


def _valid_params(pair, prompt, stack):
    """As the claimant would get them, with the request that they belong to."""
    if pair.name == PULL:
        return pair.decoder, prefilled(pair.prefiller, prompt)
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


def test_lists_that_fit_in_neither_cache(pair):
    """Each list needs 152 blocks, and each server has 70. A third list's client leaves."""
    whole, streamed, left = (fresh(*[300] * 8) for _ in range(3))
    options = {"max_tokens": 4, "ignore_eos": True, "return_token_ids": True, "n": 2}
    options |= {"temperature": 1, "seed": 1}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}

    def ask(server, **body):
        def post(prompts, **more):
            sent = options | body | more | {"prompt": prompts}
            return requests.post(f"{server.url}/v1/completions", json=sent, timeout=60)

        answer, stream = at_once(
            lambda send: send(), [lambda: post(whole), lambda: post(streamed, **streaming)]
        )
        *events, usage, end = [line[6:] for line in stream.text.splitlines() if line]
        by_index = [[] for _ in range(16)]
        for event in events:
            (choice,) = json.loads(event)["choices"]
            by_index[choice["index"]] += choice["token_ids"]
        assert (len({json.loads(event)["id"] for event in events}), end) == (1, "[DONE]")
        whole_answer = answer.json() | {"id": None, "created": None}
        return whole_answer, by_index, json.loads(usage)["usage"]

    before = pair.decoder.loaded_tokens()
    with abandoned(pair.proxy, left, stream=True) as link:
        link.getresponse().readline()
    merged = ask(pair.proxy)
    assert pair.decoder.loaded_tokens() - before >= 17 * 299
    assert merged == ask(pair.decoder, cache_salt="other")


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
