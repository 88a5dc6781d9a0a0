"""What the proxy sends to each server, and which requests it refuses."""

import io

import pytest

from tests.proxy.marks import layerwise_only

pytestmark = pytest.mark.anyio


def _without_params(request):
    return {name: value for name, value in request.body.items() if name != "kv_transfer_params"}


async def test_the_prefiller_computes_one_token_and_the_decoder_gets_the_request(proxy):
    body = {"prompt": "a", "n": 2, "max_tokens": 9, "min_tokens": 5, "logprobs": 3, "seed": 1}
    assert await proxy.texts(**body) == ["a/0", "a/1"]
    one_token = {"n": 1, "max_tokens": 1, "min_tokens": 0, "stream": False}
    assert (
        _without_params(proxy.prefillers[0].requests[0]) == {"prompt": "a", "seed": 1} | one_token
    )
    assert _without_params(proxy.decoders[0].requests[0]) == body


@pytest.mark.parametrize(
    "fields", [{"prompt_logprobs": 0}, {"echo": True, "logprobs": 0}, {"use_beam_search": True}]
)
async def test_what_the_decoder_must_compute_skips_the_prefiller(proxy, fields):
    assert await proxy.texts(prompt="a", **fields) == ["a/0"]
    assert not any(prefiller.requests for prefiller in proxy.prefillers)


@pytest.mark.parametrize("fields", [{}, {"prompt_logprobs": 0}])
async def test_a_clients_transfer_params_reach_no_server(proxy, fields):
    params = {"kv_transfer_params": {"from": "client"}, "ec_transfer_params": {"from": "client"}}
    await proxy.texts(prompt="a", vllm_xargs=params | {"own": 1}, **params, **fields)
    bodies = [request.body for backend in proxy.backends for request in backend.requests]
    assert "client" not in str(bodies)
    assert bodies[-1]["vllm_xargs"] == {"own": 1}


@pytest.mark.parametrize(
    ("data", "status", "message"),
    [
        (b"{", 400, "not JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"prompt": [' + b'"a",' * 1024 + b'"a"]}', 400, "at most 1024 prompts"),
        (None, 413, "67,108,864 bytes"),
    ],
    ids=["broken", "array", "prompts", "bytes"],
)
async def test_bad_bodies_are_refused_by_the_proxy(proxy, data, status, message):
    body = io.BytesIO(data or b" " * (2**26 + 1))
    async with proxy.client.post("/v1/completions", data=body) as reply:
        assert reply.status == status
        assert message in (await reply.json())["error"]["message"]
    assert not any(backend.requests for backend in proxy.backends)


@layerwise_only
async def test_a_callback_is_taken_only_while_its_request_is_open(proxy):
    await proxy.texts(prompt="a")
    url = proxy.decoders[0].requests[0].body["kv_transfer_params"]["metaserver"]
    for query in url.partition("?")[2], "call=guess":
        assert "no such request" in await proxy.error(404, path=f"/v1/metaserver?{query}")


async def test_every_host_may_be_ipv6(deploy):
    proxy = await deploy(host="::1")
    assert (await proxy.texts(prompt="a"), proxy.loaded()) == (["a/0"], ["a"])
