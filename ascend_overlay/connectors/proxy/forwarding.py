"""Calls a prefiller, or relays a decoder's answer. Either tries another server if one fails."""

import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web

from ascend_overlay.connectors.proxy.backends import Backend, Fleet, Unavailable, logger
from ascend_overlay.connectors.proxy.call import Call, Rejected


class _ClientLeft(Exception):
    """Apart from aiohttp's own error, which would pass for the decoder's."""


async def prefill(
    session: aiohttp.ClientSession,
    fleet: Fleet,
    call: Call,
    body: dict[str, Any],
    trying: Callable[[Backend], None] = lambda backend: None,
) -> tuple[Backend, Any]:
    """With the kv_transfer_params that it answered."""
    failures: dict[Backend, str] = {}
    while backend := fleet.choose(failures):
        trying(backend)
        # One request may need several prefills, and vLLM must not see one id twice.
        own_id = f"{call.headers['X-Request-Id']}-{secrets.token_hex(4)}"
        headers = call.headers | {"X-Request-Id": own_id}
        try:
            async with (
                backend.called(),
                session.post(backend.url + call.path, json=body, headers=headers) as reply,
            ):
                data = await reply.read()
            if reply.status == 200:
                return backend, json.loads(data).get("kv_transfer_params")
            if reply.status < 500 and reply.status != 429:
                raise Rejected(reply.status, data)
            raise Unavailable(f"{backend.url} answered {reply.status}: {_message(data)}")
        except (Unavailable, ValueError, AttributeError) as error:
            failures[backend] = str(error)
            logger.warning("A prefill failed: %s", error)
    raise fleet.none_left(failures.values())


async def relay(
    session: aiohttp.ClientSession,
    fleet: Fleet,
    request: web.Request,
    headers: dict[str, str],
    body: dict[str, Any] | None,
) -> web.StreamResponse:
    failures: dict[Backend, str] = {}
    response = web.StreamResponse()
    while backend := fleet.choose(failures):
        url = backend.url + request.path
        try:
            async with (
                backend.called(),
                session.request(request.method, url, json=body, headers=headers) as reply,
            ):
                kind = {"Content-Type": reply.headers.get("Content-Type", "application/json")}
                if reply.content_type != "text/event-stream":
                    return web.Response(status=reply.status, body=await reply.read(), headers=kind)
                response.headers.update(kind)
                async for data in reply.content.iter_any():
                    await _send(request, response, data)
                return response
        except _ClientLeft:
            return response
        except Unavailable as error:
            logger.warning("A %s failed: %s", fleet.role, error)
            if response.prepared:  # too late for another, and for a status
                event = Rejected.saying(503, f"The {fleet.role} {error}.").body
                with suppress(_ClientLeft):
                    await _send(request, response, b"\n\ndata: " + event + b"\n\n")
                return response
            failures[backend] = str(error)
    raise fleet.none_left(failures.values())


async def _send(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    try:
        await response.prepare(request)
        await response.write(data)
    except ConnectionError:
        raise _ClientLeft from None


def _message(data: bytes) -> str:
    try:
        return str(json.loads(data)["error"]["message"]).rstrip(".")
    except (ValueError, KeyError, TypeError):
        return data[:200].decode(errors="replace")
