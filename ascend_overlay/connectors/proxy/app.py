"""Handles the proxy's routes, and starts and stops its HTTP server."""

import asyncio
import signal
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from ascend_overlay.connectors.proxy.answers import (
    BufferedResponse,
    ClientDisconnected,
    ClientStream,
)
from ascend_overlay.connectors.proxy.backends import BackendGroup, logger
from ascend_overlay.connectors.proxy.clock import AsyncClock
from ascend_overlay.connectors.proxy.errors import RequestError
from ascend_overlay.connectors.proxy.forwarding import Forwarder
from ascend_overlay.connectors.proxy.layerwise import LayerwiseProtocol
from ascend_overlay.connectors.proxy.pull import PullProtocol
from ascend_overlay.connectors.proxy.request import ProxyRequest
from ascend_overlay.connectors.proxy.routes import ROUTES, Route
from ascend_overlay.connectors.transport.addresses import METASERVER_PATH, Address
from ascend_overlay.errors import OverlayError

MAX_BODY_BYTES = 64 * 2**20
_KEEP_ALIVE_SECONDS = 2  # less than vLLM's 5, so no request meets a closing connection


class Proxy:
    def __init__(self, forwarder: Forwarder, protocol: PullProtocol | LayerwiseProtocol) -> None:
        self._forwarder = forwarder
        self._protocol = protocol
        self.app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
        router = self.app.router
        if isinstance(protocol, LayerwiseProtocol):
            router.add_post(METASERVER_PATH, protocol.handle_callback)
        for route in ROUTES:
            # A browser asks with OPTIONS first, which vLLM answers by its CORS settings.
            for each in route, Route("OPTIONS", route.path):
                router.add_route(each.method, each.path, partial(self._forward, each))
        router.add_get("/health", self._health)
        router.add_get("/ping", self._health)
        router.add_get("/healthcheck", self._healthcheck)

    async def _forward(self, route: Route, http_request: web.Request) -> web.StreamResponse:
        request = await ProxyRequest.read(route, http_request)
        stream = ClientStream(http_request)
        try:
            if request.needs_prefiller():
                answer = await self._protocol.complete(request, stream)
            else:
                answer = await self._forwarder.decode(request, stream.write)
        except ClientDisconnected:
            return stream.response
        except RequestError as error:
            if not stream.is_started:
                raise
            await stream.write_error(error.answer, route.has_named_events)
            return stream.response
        return answer.to_response() if answer else stream.response

    async def _health(self, request: web.Request) -> web.StreamResponse:
        prefillers = self._forwarder.prefillers.health()
        decoders = self._forwarder.decoders.health()
        can_serve = any(prefillers.values()) and any(decoders.values())
        report = {"prefillers": prefillers, "decoders": decoders}
        return web.json_response(report, status=200 if can_serve else 503)

    async def _healthcheck(self, request: web.Request) -> web.StreamResponse:
        """Report health with the fields that vllm-ascend's proxy has on this route."""
        prefillers = sum(self._forwarder.prefillers.health().values())
        decoders = sum(self._forwarder.decoders.health().values())
        can_serve = prefillers and decoders
        report = {
            "status": "ok" if can_serve else "unavailable",
            "prefill_instances": prefillers,
            "decode_instances": decoders,
        }
        return web.json_response(report, status=200 if can_serve else 503)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        return error.answer.to_response()
    except web.HTTPNotFound:
        message = f"The proxy does not serve {request.method} {request.path}. Ask a server itself."
        return BufferedResponse.error(404, message).to_response()


async def run_proxy(
    address: Address,
    prefill: Sequence[str],
    decode: Sequence[str],
    callbacks: Mapping[str, Address] | None,
) -> None:
    """Serve until SIGINT or SIGTERM. With `callbacks`, the protocol is the layerwise one."""
    stop = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(address, prefill, decode, callbacks, AsyncClock()):
        await stop.wait()


@asynccontextmanager
async def serving(
    address: Address,
    prefill: Sequence[str],
    decode: Sequence[str],
    callbacks: Mapping[str, Address] | None,
    clock: AsyncClock,
) -> AsyncIterator[None]:
    """Serve on `address` while the context is open."""
    async with AsyncExitStack() as stack:
        session = await stack.enter_async_context(_client_session())
        prefillers = BackendGroup("prefiller", prefill)
        decoders = BackendGroup("decoder", decode)
        backends = prefillers.backends + decoders.backends
        await asyncio.gather(*(backend.check_health(session, clock) for backend in backends))
        for backend in backends:
            stack.callback(asyncio.create_task(backend.monitor_health(session, clock)).cancel)

        forwarder = Forwarder(session, prefillers, decoders)
        protocol: PullProtocol | LayerwiseProtocol
        if callbacks:
            protocol = LayerwiseProtocol(forwarder, callbacks)
            for url, callback in callbacks.items():
                logger.info(
                    "%s calls back at %s, which its allowed_peers must admit.", url, callback
                )
        else:
            protocol = PullProtocol(forwarder, clock)
            stack.push_async_callback(protocol.close)

        # A cancelled handler closes its connections, which tells the servers that the client left.
        app = Proxy(forwarder, protocol).app
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await _listen(runner, address)
        yield


def _client_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),  # all clients share the session
    )


async def _listen(runner: web.AppRunner, address: Address) -> None:
    try:
        await web.TCPSite(runner, address.host, address.port).start()
    except OSError as error:
        raise OverlayError(
            f"The proxy cannot listen on {address}: {error.strerror}. Change --host or --port."
        ) from None
    logger.info("Serving on http://%s", address)
