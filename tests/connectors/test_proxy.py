"""The proxy with several real servers, and on its own."""

import socket
from types import SimpleNamespace

import pytest
import requests

from tests.connectors.asking import (
    abandoned,
    at_once,
    error_in,
    fresh,
    meanwhile,
    tokens,
    tokens_in,
)
from tests.support.deployment import PULL, PUSH, connector
from tests.support.processes import command, refusal
from tests.support.server import wait_until

KEY = {"Authorization": "Bearer secret"}


@pytest.fixture(scope="module", params=[PULL, PUSH])
def fleet(request, deploy, checkpoint):
    with deploy() as deployment:
        roles = "producer", "producer", "consumer", "consumer"
        model = checkpoint("qwen3")
        started = [deployment.serve("cpu", model, connector(request.param, r)) for r in roles]
        servers = [server.ready() for server in started]
        proxy = deployment.proxy(request.param, servers[:2], servers[2:])
        yield SimpleNamespace(prefillers=servers[:2], decoders=servers[2:], proxy=proxy)


def _served(servers):
    return [server.metric("vllm:request_success_total") for server in servers]


@pytest.mark.full
def test_the_least_loaded_server_is_chosen(fleet):
    at_once(lambda prompt: tokens(fleet.proxy, prompt), fresh(*[50] * 4))
    assert _served(fleet.prefillers) == _served(fleet.decoders) == [2, 2]
    with abandoned(fleet.proxy, *fresh(20), stream=True, max_tokens=1000) as link:
        link.getresponse().readline()
        for prompt in fresh(20, 20, 20):
            tokens(fleet.proxy, prompt, 1)
        assert sorted(_served(fleet.decoders)) == [2, 5]


@pytest.mark.full
def test_another_prefiller_takes_over_from_a_frozen_and_a_dead_one(fleet):
    prompts = fresh(60, 60, 60, 60)
    loaded = sum(decoder.loaded_tokens() for decoder in fleet.decoders)
    with fleet.prefillers[0].frozen():
        with meanwhile(fleet.proxy, prompts[0]) as one, meanwhile(fleet.proxy, prompts[1]) as other:
            answers = [tokens_in(reply.result(30)) for reply in (one, other)]
    wait_until(lambda: all(requests.get(f"{fleet.proxy.url}/health").json()["prefillers"].values()))
    fleet.prefillers[1].kill()
    answers += at_once(lambda prompt: tokens(fleet.proxy, prompt), prompts[2:])
    assert sum(decoder.loaded_tokens() for decoder in fleet.decoders) - loaded == 4 * 59
    assert answers == [tokens(fleet.decoders[0], p, cache_salt="other") for p in prompts]
    assert "has not answered" in fleet.proxy.log()
    for server in fleet.prefillers[0], *fleet.decoders:
        server.settle()
    fleet.prefillers[0].kill()
    wait_until(lambda: not fleet.proxy.is_healthy(), 30)
    assert "No prefiller can serve" in error_in(fleet.proxy.post("completions", prompt=fresh(9)[0]))


@pytest.mark.full
def test_chat_keys_and_bad_requests(deployment, checkpoint):
    flags = "--no-skip-tokenizer-init", "--api-key=secret", "--served-model-name=tiny"
    _, decoder, proxy = deployment.pair(PUSH, "cpu", checkpoint("smollm2"), *flags)
    assert requests.get(f"{proxy.url}/v1/models").status_code == 401
    assert requests.get(f"{proxy.url}/v1/models", headers=KEY).json()["data"][0]["id"] == "tiny"

    def post(server, path="chat/completions", **options):
        return requests.post(f"{server.url}/v1/{path}", headers=KEY, **options)

    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chat = {"messages": messages, "temperature": 0, "max_completion_tokens": 12, "logprobs": True}
    answer = post(proxy, json=chat).json()
    assert "Paris" in answer["choices"][0]["message"]["content"]
    assert decoder.loaded_tokens() == answer["usage"]["prompt_tokens"] - 1

    assert post(proxy, json=chat | {"temperature": -1}).status_code == 400
    assert "not JSON" in error_in(post(proxy, data=b"{"))
    assert "JSON object" in error_in(post(proxy, json=[]))
    assert "at most 1024 prompts" in error_in(
        post(proxy, "completions", json={"prompt": ["a"] * 1025})
    )
    assert "67,108,864 bytes" in error_in(post(proxy, data=b" " * (2**26 + 1)))
    assert post(proxy, "metaserver?call=guess", json={}).status_code == 404


def test_wrong_usage_and_a_port_in_use():
    servers = "--prefill=http://127.0.0.1:9", "--decode=127.0.0.1:9/v1/"
    for wrong in servers[:1], (*servers, "--port=0"), (*servers, "--decode=ftp://127.0.0.1"):
        assert command("proxy", *wrong).returncode == 2
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port}" in refusal(command("proxy", *servers, f"--port={port}"))
