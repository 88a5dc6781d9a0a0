"""The routes that the proxy serves, and the headers and errors that it passes on."""

import asyncio
import gzip
import json

import aiohttp
import pytest
from aiohttp import web

from ascend_overlay.connectors.proxy.backends import Backend
from ascend_overlay.connectors.proxy.errors import BackendError
from tests.proxy.backends import EVENT_STREAM, answers, drops_the_connection, error, event, until
from tests.proxy.marks import layerwise_only, pull_only

pytestmark = pytest.mark.anyio


def _last(backends):
    return next(backend.requests[-1] for backend in backends if backend.requests)


@pytest.mark.parametrize(
    ("path", "body", "for_prefill"),
    [
        (
            "/v1/chat/completions",
            {"max_completion_tokens": 9},
            {"max_tokens": 1, "min_tokens": 0, "n": 1},
        ),
        (
            "/v1/responses",
            {"max_output_tokens": 9, "request_id": "resp_1", "tools": [{"type": "function"}]},
            {"max_output_tokens": 1, "store": False, "tools": [{"type": "function"}]},
        ),
        ("/v1/messages?beta=true", {"max_tokens": 9}, {"max_tokens": 1, "min_tokens": 0}),
        ("/cohere/v2/chat", {"max_tokens": 9}, {"max_tokens": 1}),
        (
            "/inference/v1/generate",
            {"sampling_params": {"n": 2, "seed": 1}},
            {"sampling_params": {"max_tokens": 1, "min_tokens": 0, "n": 1, "seed": 1}},
        ),
    ],
)
async def test_each_generating_api_is_disaggregated(proxy, path, body, for_prefill):
    await proxy.events(path=path, **body)
    prefill, decode = _last(proxy.prefillers), _last(proxy.decoders)
    assert (prefill.path, decode.path, len(proxy.loaded())) == (path, path, 1)
    assert prefill.body.pop("kv_transfer_params")["do_remote_decode"]
    assert decode.body.pop("kv_transfer_params")["do_remote_prefill"]
    assert prefill.body == for_prefill | {"stream": False}
    assert decode.body == body | {"stream": True}


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/tokenize", {"prompt": "a"}),
        ("POST", "/detokenize", {"tokens": [1]}),
        ("POST", "/v1/messages/count_tokens", {"messages": []}),
        ("POST", "/v1/chat/completions/batch", {"messages": [[], []]}),
        ("POST", "/v1/responses", {"background": True}),
        ("POST", "/v1/responses", {"tools": [{"type": "code_interpreter"}]}),
        ("POST", "/inference/v1/generate", {"sampling_params": {"prompt_logprobs": 0}}),
        ("GET", "/v1/models", None),
        ("GET", "/version", None),
        ("OPTIONS", "/v1/chat/completions", None),
    ],
)
async def test_other_requests_go_to_a_decoder_alone(proxy, method, path, body):
    sent = body and body | {"kv_transfer_params": {"do_remote_prefill": True}}
    async with proxy.client.request(method, path, json=sent) as reply:
        assert reply.status == 200
    seen = _last(proxy.decoders)
    assert (seen.method, seen.path, seen.body) == (method, path, body)
    assert not any(prefiller.requests for prefiller in proxy.prefillers)


async def test_transfer_params_inside_sampling_params_are_dropped(proxy):
    sampling = {"prompt_logprobs": 0, "extra_args": {"kv_transfer_params": {}, "own": 1}}
    await proxy.answer(path="/inference/v1/generate", sampling_params=sampling)
    assert _last(proxy.decoders).body["sampling_params"]["extra_args"] == {"own": 1}


@pytest.mark.parametrize(
    ("method", "path", "body"),
    [
        ("POST", "/v1/responses", {"previous_response_id": "resp_1"}),
        ("GET", "/v1/responses/resp_1?starting_after=3", None),
        ("POST", "/v1/responses/resp_1/cancel", None),
    ],
)
async def test_a_stored_response_is_found_on_the_decoder_that_has_it(proxy, method, path, body):
    for decoder, status in zip(proxy.decoders, (200, 404), strict=True):
        decoder.respond = answers(404, error(404, "no such response"))
        for _ in proxy.decoders:
            async with proxy.client.request(method, path, json=body) as reply:
                assert reply.status == status
    assert _last(proxy.decoders).path == path
    assert not any(prefiller.requests for prefiller in proxy.prefillers)


@pytest.mark.parametrize("path", ["/reset_prefix_cache", "/v1/load_lora_adapter", "/invocations"])
async def test_a_route_that_is_not_listed_reaches_no_server(proxy, path):
    assert f"does not serve POST {path}" in await proxy.error(404, path=path)
    assert not any(backend.requests for backend in proxy.backends)


async def test_healthcheck_counts_healthy_servers(proxy):
    for healthy, status, word in (2, 200, "ok"), (1, 200, "ok"), (0, 503, "unavailable"):
        for prefiller in proxy.prefillers[healthy:]:
            prefiller.health_status = 503
        await proxy.tick()
        async with proxy.client.get("/healthcheck") as reply:
            expected = {"status": word, "prefill_instances": healthy, "decode_instances": 2}
            assert (reply.status, await reply.json()) == (status, expected)


async def test_request_headers_reach_both_servers(proxy):
    forwarded = {
        "Authorization": "Bearer key",
        "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
        "X-Vllm-Priority": "-3",
        "X-Session-ID": "s",
    }
    others = {"Connection": "X-Hop", "X-Hop": "1", "X-data-parallel-rank": "3", "X-Request-Id": "r"}
    body = gzip.compress(b'{"prompt": "a"}')
    headers = forwarded | others | {"Content-Encoding": "gzip"}
    async with proxy.client.post("/v1/completions", data=body, headers=headers) as reply:
        assert reply.status == 200
    prefill, decode = _last(proxy.prefillers).headers, _last(proxy.decoders).headers
    for seen in prefill, decode:
        assert {name: seen.get(name) for name in forwarded} == forwarded
        assert (seen.get("X-Hop"), seen["Content-Type"]) == (None, "application/json")
    assert f"http://{decode['Host']}" == proxy.decoders[0].url
    assert (decode["X-Request-Id"], prefill["X-Request-Id"][:2]) == ("r", "r-")
    assert (decode["X-data-parallel-rank"], prefill.get("X-data-parallel-rank")) == ("3", None)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["a", ["a", "b"]])
async def test_the_decoders_headers_reach_the_client(proxy, prompt, stream):
    async def with_headers(request, body):
        answer = {"choices": [{"index": 0}]}
        data = event(answer) + b"data: [DONE]\n\n" if stream else json.dumps(answer).encode()
        response = web.Response(body=data, headers=EVENT_STREAM if stream else None)
        response.headers["X-Request-Id"] = request.headers["X-Request-Id"]
        response.headers.extend([("endpoint-load-metrics", "x"), ("Vary", "a"), ("Vary", "b")])
        response.enable_compression(web.ContentCoding.gzip)
        return response

    for decoder in proxy.decoders:
        decoder.respond = with_headers
    async with proxy.post(prompt=prompt, stream=stream, headers={"X-Request-Id": "r"}) as reply:
        assert "choices" in await reply.text()
        assert (reply.headers["X-Request-Id"], reply.headers["endpoint-load-metrics"]) == ("r", "x")
        assert reply.headers.getall("Vary") == ["a", "b"]


async def test_headers_that_are_not_utf8_fail_no_request(proxy):
    reader, writer = await asyncio.open_connection(*proxy.address)
    head = b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nX-Name: caf\xe9\r\nContent-Length: 2"
    writer.write(head + b"\r\n\r\n{}")
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    writer.close()


async def test_one_clients_cookie_is_not_sent_for_another(deploy):
    proxy = await deploy(decoders=1, host="localhost")
    proxy.decoders[0].respond = answers(200, {}, {"Set-Cookie": "user=first"})
    for _ in range(2):
        async with proxy.post(prompt="a") as reply:
            assert reply.headers["Set-Cookie"] == "user=first"
        proxy.client.cookie_jar.clear()
    assert "Cookie" not in _last(proxy.decoders).headers


async def test_a_prefillers_rejection_keeps_its_status_and_headers(proxy):
    proxy.prefillers[0].respond = answers(401, {"error": "no key"}, {"WWW-Authenticate": "Bearer"})
    async with proxy.post(prompt="a") as reply:
        assert (reply.status, await reply.json()) == (401, {"error": "no key"})
        assert reply.headers["WWW-Authenticate"] == "Bearer"


@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_with_no_prefiller_the_answer_is_503(proxy, stream, is_known):
    for prefiller in proxy.prefillers:
        await prefiller.stop()
    await proxy.tick(int(is_known))
    assert "No prefiller can serve" in await proxy.error(503, prompt="a", stream=stream)


@layerwise_only
async def test_a_decoder_that_recomputes_serves_with_no_prefiller(proxy):
    for prefiller, decoder in zip(proxy.prefillers, proxy.decoders, strict=True):
        await prefiller.stop()
        decoder.recomputes = True
    await proxy.tick()
    assert await proxy.texts(prompt="a") == ["a/0"]
    assert (await proxy.events(prompt="a"))[0]["choices"][0]["text"] == "a/0"


@pull_only
async def test_a_broken_messages_stream_ends_with_a_named_event(proxy):
    """Anthropic's clients skip an event that has no name, and would take the answer as whole."""

    async def dies_midway(request, body):
        stream = web.StreamResponse(headers=EVENT_STREAM)
        await stream.prepare(request)
        await stream.write(b"event: message_start\n" + event({}))
        await until(lambda: has_read)
        return await drops_the_connection(request, body)

    has_read = False
    proxy.decoders[0].respond = dies_midway
    async with proxy.post("/v1/messages", stream=True) as reply:
        has_read = await reply.content.readline()
        name, data = (await reply.text()).strip().splitlines()[-2:]
    assert (name, json.loads(data.removeprefix("data: "))["type"]) == ("event: error", "error")


async def test_an_error_without_text_is_named_by_its_type():
    with pytest.raises(BackendError, match=r"failed: ClientConnectionError$"):
        async with Backend("http://127.0.0.1:9").track_request():
            raise aiohttp.ClientConnectionError
