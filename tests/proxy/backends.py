"""Small HTTP servers that play a prefiller and a decoder, with no engine.

tests/connectors/ runs the proxy against real vLLM, which checks what these assume of it.
"""

import asyncio
import json
import socket
from types import SimpleNamespace

import aiohttp
from aiohttp import web

from ascend_overlay.connectors.transport.addresses import Address
from ascend_overlay.connectors.transport.messages import ClaimReplies
from ascend_overlay.connectors.transport.rpc import Listener

EVENT_STREAM = {"Content-Type": "text/event-stream; charset=utf-8"}


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.002)


def listening_socket(host, port=0):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return socket.create_server((host, port), family=family, backlog=1024)


def error(status, message):
    return {"error": {"message": message, "type": "Error", "code": status}}


def event(data):
    return f"data: {json.dumps(data, ensure_ascii=False)}\n\n".encode()


def answers(status, body, headers=None):
    """Return a `respond` that always gives this answer."""

    async def respond(request, body_):
        return web.json_response(body, status=status, headers=headers)

    return respond


async def hangs(request, body):
    await asyncio.Event().wait()


async def drops_the_connection(request, body):
    request.transport.abort()
    return web.Response()


class Backend:
    """Records its requests. A test replaces `respond` to make it misbehave."""

    def __init__(self, host):
        self.host = host
        self.requests = []
        self.open_requests = 0
        self.health_status = 200
        self.is_frozen = False
        self.frozen_checks = 0

    async def start(self):
        app = web.Application(client_max_size=2**27)
        app.router.add_get("/health", self._health)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.01)
        await self._runner.setup()
        listener = listening_socket(self.host)
        self.url = f"http://{Address(self.host, listener.getsockname()[1])}"
        await web.SockSite(self._runner, listener, backlog=1024).start()

    async def stop(self):
        if self._runner.server:
            await self._runner.cleanup()

    async def _health(self, request):
        if self.is_frozen:
            self.frozen_checks += 1
            try:
                await until_thawed(self)
            finally:
                self.frozen_checks -= 1
        return web.Response(status=self.health_status)

    async def _handle(self, request):
        body = await request.json() if request.body_exists else None
        self.requests.append(
            SimpleNamespace(
                method=request.method, path=request.path_qs, headers=request.headers, body=body
            )
        )
        self.open_requests += 1
        try:
            await until_thawed(self)
            return await self.respond(request, body)
        finally:
            self.open_requests -= 1


async def until_thawed(backend):
    while backend.is_frozen:
        await asyncio.sleep(0.002)


class Prefiller(Backend):
    """Holds each pulled prompt until it is loaded or released, and has room for `capacity`."""

    def __init__(self, host):
        super().__init__(host)
        self.capacity = 10_000
        self.held = {}  # prompts, by lease id
        self.released = set()
        self._side_channel = None
        self._side_address = Address(host, 0)

    async def start(self):
        await super().start()
        self.open_side_channel()

    async def stop(self):
        await super().stop()
        self.close_side_channel()

    def open_side_channel(self):
        self._side_channel = Listener(self._side_address, self._on_update)
        self._side_address = self._side_channel.address

    def close_side_channel(self):
        if self._side_channel:
            self._side_channel.close()
        self._side_channel = None

    def _on_update(self, connection, update):
        for release in update.releases:
            self.released.add(release.lease_id)
            self.held.pop(release.lease_id, None)
        return ClaimReplies([])

    async def respond(self, request, body):
        if body.get("prompt") == "invalid":
            return web.json_response(error(400, "invalid prompt"), status=400)
        lease_id = body["kv_transfer_params"].get("transfer_id")
        if lease_id is None:  # layerwise
            return web.json_response({"kv_transfer_params": None})
        while len(self.held) >= self.capacity:
            await asyncio.sleep(0.002)
        if lease_id not in self.released:
            self.held[lease_id] = body.get("prompt")
        params = {
            "do_remote_prefill": True,
            "remote_host": self._side_address.host,
            "remote_port": self._side_address.port,
            "remote_request_id": lease_id,
        }
        return web.json_response({"kv_transfer_params": params})


class Decoder(Backend):
    """Answers as /v1/completions does, with the text "PROMPT/SAMPLE" and 3 + 2 tokens of usage."""

    def __init__(self, host, prefillers):
        super().__init__(host)
        self.room = asyncio.Semaphore(10_000)  # for prompts
        self.recomputes = False
        self.loaded = []  # the prompts that came from a prefiller
        self._prefillers = prefillers

    async def respond(self, request, body):
        body = body or {}
        prompts = body.get("prompt")
        if not isinstance(prompts, list) or isinstance(prompts[0], int):
            prompts = [prompts]
        name = f"cmpl-{request.headers.get('X-Request-Id')}"
        samples = int(body.get("n", 1))
        choices = [
            {"index": number * samples + sample, "text": f"{prompt}/{sample}"}
            for number, prompt in enumerate(prompts)
            for sample in range(samples)
        ]
        usage = {
            "prompt_tokens": 3 * len(prompts),
            "completion_tokens": 2 * len(choices),
            "prompt_tokens_details": {"cached_tokens": len(prompts)},
        }
        stream = web.StreamResponse(headers=EVENT_STREAM)
        if body.get("stream"):  # vLLM sends the status before the engine has the request
            await stream.prepare(request)
        params = body.get("kv_transfer_params", {})
        loads = (self._load(params, f"{name}-{n}", prompt) for n, prompt in enumerate(prompts))
        has_failed = not all(await asyncio.gather(*loads)) and not self.recomputes
        failure = error(500, "The KV transfer failed")
        if not body.get("stream"):
            answer = {"id": name, "choices": choices, "usage": usage}
            return web.json_response(
                failure if has_failed else answer, status=(200, 500)[has_failed]
            )
        events = [{"id": name, "choices": [choice]} for choice in choices]
        if body.get("stream_options", {}).get("include_usage"):
            events.append({"id": name, "choices": [], "usage": usage})
        await stream.write(b"".join(map(event, [failure] if has_failed else events)))
        await stream.write(b"data: [DONE]\n\n")
        return stream

    async def _load(self, params, request_id, prompt):
        """Fetch one prompt's cache as `params` say. Return False if that fails."""
        async with self.room:
            if url := params.get("metaserver"):
                offer = {"request_id": request_id, "do_remote_decode": True}
                async with (
                    aiohttp.ClientSession() as session,
                    session.post(url, json=offer) as reply,
                ):
                    if reply.ok:
                        self.loaded.append(prompt)
                    return reply.ok
            for prefiller in self._prefillers:
                if params.get("remote_request_id") in prefiller.held:
                    self.loaded.append(prefiller.held.pop(params["remote_request_id"]))
            return True
