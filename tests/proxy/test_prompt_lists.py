"""Requests with several prompts, which may not fit in a server's cache all at once."""

import asyncio

import pytest
from aiohttp import web

from tests.proxy.backends import EVENT_STREAM, drops_the_connection, error, event, hangs, until
from tests.proxy.marks import pull_only

pytestmark = pytest.mark.anyio
PROMPTS = list("abcdefgh")


@pytest.fixture
async def small(deploy):
    """A prefiller with room for three prompts, and a decoder with room for two."""
    proxy = await deploy(prefillers=1, decoders=1)
    proxy.prefillers[0].capacity = 3
    proxy.decoders[0].room = asyncio.Semaphore(2)
    return proxy


def _choices(prompts, n):
    texts = [f"{prompt}/{sample}" for prompt in prompts for sample in range(n)]
    return [{"index": index, "text": text} for index, text in enumerate(texts)]


def _usage(prompts, n):
    return {
        "prompt_tokens": 3 * len(prompts),
        "completion_tokens": 2 * n * len(prompts),
        "prompt_tokens_details": {"cached_tokens": len(prompts)},
    }


def _replace_for(server, prompt, fault):
    respond = server.respond
    server.respond = lambda request, body: (fault if body["prompt"] == prompt else respond)(
        request, body
    )


@pytest.mark.parametrize("n", [1, 3, "3"])
@pytest.mark.parametrize("prompts", [PROMPTS, ["a"] * 8, [[n, n] for n in range(8)]])
async def test_a_list_larger_than_either_cache_gets_one_answer(small, prompts, n):
    answer = await small.answer(prompt=prompts, n=n, headers={"X-Request-Id": "mine"})
    assert answer == {
        "id": "cmpl-mine",
        "choices": _choices(prompts, int(n)),
        "usage": _usage(prompts, int(n)),
    }
    assert small.loaded() == prompts
    assert sorted(each.body["prompt"] for each in small.prefillers[0].requests) == prompts


@pytest.mark.parametrize("include_usage", [False, True])
@pytest.mark.parametrize("n", [1, "3"])
async def test_a_streamed_list_is_one_stream(small, n, include_usage):
    options = {"stream_options": {"include_usage": include_usage}}
    *events, end = await small.events(prompt=PROMPTS, n=n, headers={"X-Request-Id": "x"}, **options)
    assert end == "[DONE]"
    if include_usage:
        assert events.pop() == {"id": "cmpl-x", "choices": [], "usage": _usage(PROMPTS, int(n))}
    events.sort(key=lambda each: each["choices"][0]["index"])
    assert events == [{"id": "cmpl-x", "choices": [each]} for each in _choices(PROMPTS, int(n))]


async def test_several_lists_and_a_single_prompt_at_once(small):
    lists = [[f"{name}{prompt}" for prompt in PROMPTS] for name in "wxyz"]
    *answers, single = await asyncio.gather(*(small.texts(prompt=p) for p in (*lists, "one")))
    assert answers == [[f"{prompt}/0" for prompt in prompts] for prompts in lists]
    assert (single, len(small.loaded())) == (["one/0"], 33)


@pull_only
async def test_a_client_that_leaves_a_long_list_frees_everything(small):
    prefiller, decoder = small.backends
    respond, decoder.respond = decoder.respond, hangs
    leaving = small.in_background(prompt=[str(number) for number in range(1024)])
    await until(lambda: (prefiller.open_requests, decoder.open_requests) == (125, 3))
    leaving.cancel()
    await until(small.is_idle)
    assert len(prefiller.requests) == 128  # the others were never started
    decoder.respond = respond
    assert await small.texts(prompt="a") == ["a/0"]


@pull_only
@pytest.mark.parametrize("stream", [False, True])
async def test_one_invalid_prompt_ends_the_whole_list(small, stream):
    small.decoders[0].respond = hangs
    assert await small.error(400, prompt=[*PROMPTS, "invalid"], stream=stream) == "invalid prompt"
    await until(small.is_idle)


@pull_only
async def test_each_prompt_fails_over_on_its_own(proxy):
    proxy.prefillers[0].respond = proxy.decoders[1].respond = drops_the_connection
    *events, _ = await proxy.events(prompt=PROMPTS)
    assert sorted(each["choices"][0]["text"] for each in events) == [f"{p}/0" for p in PROMPTS]
    assert proxy.loaded() == PROMPTS


@pull_only
@pytest.mark.parametrize(
    ("ending", "message"),
    [(event(error(500, "no memory")) + b"data: [DONE]\n\n", "no memory"), (b"", "ended early")],
    ids=["error", "truncated"],
)
async def test_a_prompt_that_fails_midstream_ends_the_stream(small, ending, message):
    async def fails(request, body):
        stream = web.StreamResponse(headers=EVENT_STREAM)
        await stream.prepare(request)
        # A byte at a time, so that events and characters are split.
        for byte in event({"choices": [{"index": 0, "text": "é\u2028"}]}) + ending:
            await stream.write(bytes([byte]))
            await asyncio.sleep(0)
        return stream

    small.decoders[0].respond = hangs
    _replace_for(small.decoders[0], "b", fails)
    first, last = await small.events(prompt=["a", "b"])
    assert first["choices"] == [{"index": 1, "text": "é\u2028"}]
    assert message in last["error"]["message"]
    await until(small.is_idle)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": [["1", "2"], ["3"]]},
        {"prompt": [[[1], [2]]]},
        {"prompt": ["a", [1]]},
        {"prompt": ["a", "b"], "prompt_embeds": ["AAAA"]},
    ],
)
async def test_a_list_that_cannot_be_split_is_left_to_the_decoder(small, fields):
    """A prefiller that got several prompts at once would hold blocks that nobody can claim."""
    await small.answer(**fields)
    assert (small.prefillers[0].requests, small.decoders[0].requests[0].body) == ([], fields)
