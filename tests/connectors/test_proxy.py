"""The proxy with real servers. tests/proxy/ has all that needs no engine."""

import json
import re
from types import SimpleNamespace

import pytest
import requests

from ascend_overlay.connectors.proxy.routes import ROUTES
from tests.connectors.asking import (
    at_once,
    error_in,
    fresh,
    meanwhile,
    tokens,
    tokens_in,
)
from tests.support.deployment import PULL, PUSH, connector
from tests.support.server import wait_until

KEY = {"Authorization": "Bearer secret"}
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module", params=[PULL, PUSH])
def fleet(request, deploy, checkpoint):
    with deploy() as deployment:
        roles = "producer", "producer", "consumer", "consumer"
        model = checkpoint("qwen3")
        started = [deployment.serve("cpu", model, connector(request.param, r)) for r in roles]
        servers = [server.ready() for server in started]
        proxy = deployment.proxy(request.param, servers[:2], servers[2:])
        yield SimpleNamespace(prefillers=servers[:2], decoders=servers[2:], proxy=proxy)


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


@pytest.fixture(scope="module", params=[PULL, pytest.param(PUSH, marks=pytest.mark.full)])
def chat(request, deploy, checkpoint):
    """A pair with a tokenizer and an API key. It loads whole prompts, as it caches no prefixes."""
    flags = ["--no-skip-tokenizer-init", "--api-key=secret", "--served-model-name=tiny"]
    flags += ["--no-enable-prefix-caching", "--enable-scale-out", "--enable-request-id-headers"]
    env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with deploy() as deployment:
        model = checkpoint("smollm2")
        prefiller, decoder, proxy = deployment.pair(request.param, "cpu", model, *flags, env=env)
        yield SimpleNamespace(prefiller=prefiller, decoder=decoder, proxy=proxy)


def _post(server, path, **body):
    reply = requests.post(
        server.url + path, json={"model": "tiny"} | body, headers=KEY | {"X-Request-Id": "mine"}
    )
    assert reply.ok, reply.text
    assert reply.headers["X-Request-Id"] == "mine"
    return reply


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": MESSAGES, "max_completion_tokens": 9, "logprobs": 1}),
        ("/v1/responses", {"input": MESSAGES, "max_output_tokens": 9}),
        ("/v1/messages", {"messages": MESSAGES, "max_tokens": 9}),
    ],
    ids=["chat", "responses", "messages"],
)
def test_each_chat_api_loads_its_prompt_from_the_prefiller(chat, path, body):
    length = _post(chat.proxy, "/tokenize", messages=MESSAGES).json()["count"]
    before = chat.decoder.loaded_tokens()
    for stream in False, True:
        assert "Paris" in _post(chat.proxy, path, temperature=0, stream=stream, **body).text
    assert chat.decoder.loaded_tokens() - before == 2 * (length - 1)
    chat.prefiller.settle()


def test_tokens_in_and_out(chat):
    prompt = _post(chat.proxy, "/tokenize", messages=MESSAGES).json()["tokens"]
    before = chat.decoder.loaded_tokens()
    sampling = {"max_tokens": 9, "temperature": 0}
    answer = _post(chat.proxy, "/inference/v1/generate", token_ids=prompt, sampling_params=sampling)
    generated = answer.json()["choices"][0]["token_ids"]
    assert "Paris" in _post(chat.proxy, "/detokenize", tokens=generated).json()["prompt"]
    assert chat.decoder.loaded_tokens() - before == len(prompt) - 1


def test_stored_and_background_responses(chat):
    ask = {"input": "Hello", "max_output_tokens": 2}
    first = _post(chat.proxy, "/v1/responses", **ask).json()["id"]
    second = _post(chat.proxy, "/v1/responses", previous_response_id=first, background=True, **ask)
    url = f"{chat.proxy.url}/v1/responses/{second.json()['id']}"
    wait_until(lambda: requests.get(url, headers=KEY).json()["output"], 30)


def test_the_api_key_is_checked(chat):
    url = f"{chat.proxy.url}/v1/models"
    assert requests.get(url).status_code == 401
    assert requests.get(url, headers=KEY).json()["data"][0]["id"] == "tiny"


def test_every_route_that_takes_transfer_params_is_disaggregated(chat):
    """A vLLM release that gives them to another API fails here."""
    api = requests.get(f"{chat.decoder.url}/openapi.json").json()
    schemas = api["components"]["schemas"]
    takers = {
        name for name, each in schemas.items() if "kv_transfer_params" in each.get("properties", {})
    }
    taking = {
        path
        for path, methods in api["paths"].items()
        if takers
        & set(
            re.findall(r"schemas/([\w-]+)", json.dumps(methods.get("post", {}).get("requestBody")))
        )
        and not path.endswith("/render")
    }
    # vLLM serves Cohere's API only with that company's SDK installed.
    assert taking | {"/cohere/v2/chat"} == {
        route.path for route in ROUTES if route.one_token_fields
    }


def test_with_the_prefiller_killed_each_api_gives_503(chat):
    """This leaves the pair broken, so it comes last."""
    chat.prefiller.kill()
    for path in "/v1/chat/completions", "/v1/messages":
        for stream in False, True:
            body = {"model": "tiny", "messages": MESSAGES, "max_tokens": 9, "stream": stream}
            reply = requests.post(chat.proxy.url + path, json=body, headers=KEY)
            assert (reply.status_code, "No prefiller can serve" in reply.text) == (503, True)
