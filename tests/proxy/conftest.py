"""A real proxy in the test's event loop, between small backends on loopback."""

import asyncio
import json
from contextlib import AsyncExitStack

import aiohttp
import pytest

from ascend_overlay.connectors.proxy.app import serving
from ascend_overlay.connectors.proxy.callbacks import callback_addresses
from ascend_overlay.connectors.transport.addresses import Address
from tests.proxy.backends import Decoder, Prefiller, listening_socket, until
from tests.proxy.clock import ManualAsyncClock


class Deployment:
    """Two prefillers and two decoders, unless told otherwise, and their proxy."""

    async def start(self, stack, layerwise, host="127.0.0.1", prefillers=2, decoders=2):
        self.clock = ManualAsyncClock()
        self.prefillers = [Prefiller(host) for _ in range(prefillers)]
        self.decoders = [Decoder(host, self.prefillers) for _ in range(decoders)]
        self.backends = self.prefillers + self.decoders
        for backend in self.backends:
            await backend.start()
            stack.push_async_callback(backend.stop)
        with listening_socket(host) as free:
            self.address = address = Address(host, free.getsockname()[1])
        prefill = [each.url for each in self.prefillers]
        decode = [each.url for each in self.decoders]
        callbacks = callback_addresses(address, decode) if layerwise else None
        await stack.enter_async_context(serving(address, prefill, decode, callbacks, self.clock))
        self.client = await stack.enter_async_context(
            aiohttp.ClientSession(f"http://{address}", timeout=aiohttp.ClientTimeout(10))
        )
        await self.tick(0)
        return self

    async def tick(self, seconds=1):
        """Advance the clock a second at a time, waiting for each health check that can end."""
        for step in [1] * seconds or [0]:
            await self.clock.advance(step)
            await until(
                lambda: len(self.clock.timeouts) == sum(b.frozen_checks for b in self.backends)
            )

    def post(self, path="/v1/completions", headers=None, **body):
        return self.client.post(path, json=body, headers=headers)

    async def answer(self, status=200, **request):
        async with self.post(**request) as reply:
            assert reply.status == status, await reply.text()
            return await reply.json()

    async def texts(self, **request):
        return [choice["text"] for choice in (await self.answer(**request))["choices"]]

    async def error(self, status, **request):
        return (await self.answer(status, **request))["error"]["message"]

    async def events(self, **request):
        """Return the data of a streamed answer's events."""
        async with self.post(stream=True, **request) as reply:
            assert (reply.status, reply.content_type) == (200, "text/event-stream")
            lines = (await reply.read()).splitlines()
        data = [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: ")]
        return ["[DONE]" if each == b"[DONE]" else json.loads(each) for each in data]

    def in_background(self, **request):
        return asyncio.create_task(self.texts(**request))

    def loaded(self):
        return sorted(prompt for decoder in self.decoders for prompt in decoder.loaded)

    def is_idle(self):
        is_holding = any(prefiller.held for prefiller in self.prefillers)
        return not is_holding and not any(backend.open_requests for backend in self.backends)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=[False, True], ids=["pull", "layerwise"])
def layerwise(request):
    return request.param


@pytest.fixture
async def deploy(anyio_backend, layerwise):
    async with AsyncExitStack() as stack:
        yield lambda **options: Deployment().start(stack, layerwise, **options)


@pytest.fixture
async def proxy(deploy):
    return await deploy()
