"""Defines the proxy's routes, and starts and stops its HTTP server."""

import asyncio
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager

import aiohttp
from aiohttp import web

from ascend_overlay.connectors.proxy.backends import BackendGroup, logger
from ascend_overlay.connectors.proxy.clock import Clock
from ascend_overlay.connectors.proxy.errors import BackendError, RequestError
from ascend_overlay.connectors.proxy.forwarding import forward
from ascend_overlay.connectors.proxy.layerwise import LayerwiseProtocol
from ascend_overlay.connectors.proxy.pull import PullProtocol
from ascend_overlay.connectors.proxy.request import ProxyRequest, forwarded_headers
from ascend_overlay.connectors.transport.addresses import METASERVER_PATH, Address
from ascend_overlay.errors import OverlayError

MAX_BODY_BYTES = 64 * 2**20
_KEEP_ALIVE_SECONDS = 2  # less than vLLM's 5, so no request meets a closing connection

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Proxy:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        prefill: Sequence[str],
        decode: Sequence[str],
        callback: Address | None,
    ) -> None:
        self._session = session
        self.groups = prefillers, decoders = (
            BackendGroup("prefiller", prefill),
            BackendGroup("decoder", decode),
        )
        self._decoders = decoders
        self.app = web.Application(middlewares=[_errors_as_json], client_max_size=MAX_BODY_BYTES)
        routes = self.app.router
        self._protocol: PullProtocol | LayerwiseProtocol
        if callback:
            url = f"http://{callback}{METASERVER_PATH}"
            self._protocol = LayerwiseProtocol(session, prefillers, decoders, url)
            routes.add_post(METASERVER_PATH, self._protocol.handle_callback)
        else:
            self._protocol = PullProtocol(session, prefillers, decoders)
        routes.add_post("/v1/completions", self._complete)
        routes.add_post("/v1/chat/completions", self._complete)
        routes.add_get("/v1/models", self._models)
        routes.add_get("/health", self._health)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        proxied = await ProxyRequest.read(request)
        if proxied.needs_prefiller:
            return await self._protocol.complete(request, proxied)
        return await forward(self._session, self._decoders, request, proxied.headers, proxied.body)

    async def _models(self, request: web.Request) -> web.StreamResponse:
        return await forward(
            self._session, self._decoders, request, forwarded_headers(request), None
        )

    async def _health(self, request: web.Request) -> web.StreamResponse:
        found = {f"{f.role}s": {b.url: b.is_healthy for b in f.backends} for f in self.groups}
        can_serve = all(any(group.values()) for group in found.values())
        return web.json_response(found, status=200 if can_serve else 503)


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        return error.to_response()
    except BackendError as error:
        return RequestError.from_message(503, str(error)).to_response()


async def run_proxy(
    address: Address, prefill: Sequence[str], decode: Sequence[str], callback: Address | None
) -> None:
    """Serve until SIGINT or SIGTERM. A `callback` address selects the layerwise protocol."""
    stop = asyncio.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with serving(address, prefill, decode, callback, Clock()):
        await stop.wait()


@asynccontextmanager
async def serving(
    address: Address,
    prefill: Sequence[str],
    decode: Sequence[str],
    callback: Address | None,
    clock: Clock,
) -> AsyncIterator[None]:
    """Serve on `address` while the context is open."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
    async with aiohttp.ClientSession(
        connector=connector, timeout=aiohttp.ClientTimeout()
    ) as session:
        proxy = Proxy(session, prefill, decode, callback)
        backends = [backend for group in proxy.groups for backend in group.backends]
        await asyncio.gather(*(backend.check_health(session, clock) for backend in backends))
        # Cancelling a handler closes its calls, which is how servers learn that a client has left.
        runner = web.AppRunner(proxy.app, handler_cancellation=True, access_log=None)
        await runner.setup()
        monitors = [
            asyncio.create_task(backend.monitor_health(session, clock)) for backend in backends
        ]
        try:
            await _listen(runner, address)
            yield
        finally:
            await runner.cleanup()
            for monitor in monitors:
                monitor.cancel()


async def _listen(runner: web.AppRunner, address: Address) -> None:
    try:
        await web.TCPSite(runner, *address).start()
    except OSError as error:
        raise OverlayError(
            f"The proxy cannot listen on {address}: {error.strerror}. Change --host or --port."
        ) from None
    logger.info("Serving on http://%s", address)
