"""Which server the proxy picks, and what it does when a server fails or a client leaves."""

import pytest
from aiohttp import web

from tests.proxy.backends import (
    EVENT_STREAM,
    answers,
    drops_the_connection,
    error,
    event,
    hangs,
    until,
)
from tests.proxy.marks import pull_only

pytestmark = pytest.mark.anyio


def _counts(backends):
    return [len(backend.requests) for backend in backends]


async def _health(proxy):
    async with proxy.client.get("/health") as reply:
        return reply.status, await reply.json()


async def test_idle_servers_take_turns_and_a_busy_one_is_passed_over(proxy):
    for prompt in "abcd":
        assert await proxy.texts(prompt=prompt) == [f"{prompt}/0"]
    assert _counts(proxy.prefillers) == _counts(proxy.decoders) == [2, 2]
    assert proxy.loaded() == list("abcd")
    proxy.decoders[0].respond = hangs
    busy = proxy.in_background(prompt="long")
    await until(lambda: proxy.decoders[0].open_requests)
    for prompt in "efg":
        await proxy.texts(prompt=prompt)
    assert _counts(proxy.decoders) == [3, 5]
    busy.cancel()


@pytest.mark.parametrize(
    "fault",
    [
        drops_the_connection,
        answers(500, error(500, "out of memory")),
        answers(429, error(429, "busy")),
        answers(200, ["no object"]),
    ],
    ids=["dropped", "500", "429", "nonsense"],
)
async def test_another_prefiller_takes_over(proxy, fault):
    proxy.prefillers[0].respond = fault
    assert await proxy.texts(prompt="a") == ["a/0"]
    assert (_counts(proxy.prefillers), proxy.loaded()) == ([1, 1], ["a"])


@pytest.mark.parametrize("stream", [False, True])
async def test_another_decoder_takes_over_until_something_is_streamed(proxy, stream):
    async def dies_after_the_status(request, body):
        await web.StreamResponse(headers=EVENT_STREAM if stream else {}).prepare(request)
        return await drops_the_connection(request, body)

    proxy.decoders[0].respond = dies_after_the_status
    answer = (await proxy.events(prompt="a"))[0] if stream else await proxy.answer(prompt="a")
    assert answer["choices"][0]["text"] == "a/0"
    assert (_counts(proxy.decoders), proxy.loaded()) == ([1, 1], ["a"])


async def test_a_stream_that_breaks_ends_with_an_error_event(proxy):
    async def dies_midway(request, body):
        stream = web.StreamResponse(headers=EVENT_STREAM)
        await stream.prepare(request)
        await stream.write(event({"choices": []}))
        await until(lambda: has_read)
        return await drops_the_connection(request, body)

    has_read = False
    proxy.decoders[0].respond = dies_midway
    async with proxy.post(prompt="a", stream=True) as reply:
        has_read = await reply.content.readline()
        assert f"The decoder {proxy.decoders[0].url} failed" in await reply.text()
    assert _counts(proxy.decoders) == [1, 0]


@pytest.mark.parametrize("role", ["prefillers", "decoders"])
async def test_a_frozen_server_is_given_up_after_ten_seconds_and_used_again_later(proxy, role):
    frozen, other = getattr(proxy, role)
    frozen.is_frozen = True
    waiting = proxy.in_background(prompt="a")
    await until(lambda: frozen.open_requests)
    await proxy.tick(10)  # the first check that goes unanswered starts after one second
    assert (waiting.done(), frozen.open_requests, other.requests) == (False, 1, [])
    await proxy.tick()
    assert (await waiting, proxy.loaded()) == (["a/0"], ["a"])
    assert (await _health(proxy))[1][role] == {frozen.url: False, other.url: True}
    frozen.is_frozen = False
    await proxy.tick()
    await proxy.texts(prompt="b")
    assert _counts([frozen, other]) == [2, 1]


async def test_a_slow_or_draining_server_keeps_its_requests_and_gets_no_new_ones(proxy):
    slow, may_answer = proxy.decoders[0], False
    respond = slow.respond

    async def slowly(request, body):
        await until(lambda: may_answer)
        return await respond(request, body)

    slow.respond = slowly
    waiting = proxy.in_background(prompt="a")
    await until(lambda: slow.open_requests)
    await proxy.tick(12)
    slow.health_status = 503
    await proxy.tick(12)
    may_answer = True
    assert await waiting == ["a/0"]
    for prompt in "bc":
        await proxy.texts(prompt=prompt)
    assert _counts(proxy.decoders) == [1, 2]


async def test_with_no_decoder_the_answer_is_503_and_no_blocks_stay_held(proxy):
    for decoder in proxy.decoders:
        await decoder.stop()
    message = await proxy.error(503, prompt="a")
    assert message.startswith("No decoder can serve")
    assert all(decoder.url in message for decoder in proxy.decoders)
    await until(proxy.is_idle)
    assert (await _health(proxy))[0] == 200
    await proxy.tick()
    assert (await _health(proxy))[0] == 503


@pytest.mark.parametrize("role", ["prefillers", "decoders"])
async def test_a_client_that_leaves_ends_its_request_and_frees_its_blocks(proxy, role):
    server = getattr(proxy, role)[0]
    server.respond = hangs
    leaving = proxy.in_background(prompt="a")
    await until(lambda: server.open_requests)
    leaving.cancel()
    await until(proxy.is_idle)
    assert _counts(getattr(proxy, role)) == [1, 0]


@pull_only
async def test_a_request_that_either_server_rejects_is_not_retried_and_holds_no_blocks(proxy):
    assert await proxy.error(400, prompt="invalid") == "invalid prompt"
    assert (_counts(proxy.prefillers), _counts(proxy.decoders)) == ([1, 0], [0, 0])
    proxy.decoders[0].respond = answers(400, error(400, "too long"))
    assert await proxy.error(400, prompt="a") == "too long"
    await until(proxy.is_idle)
    assert (len(proxy.prefillers[1].released), _counts(proxy.decoders)) == (1, [1, 0])
