"""Sends requests to prefillers and decoders, and tries another server if one fails."""

import json
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web

from ascend_overlay.connectors.proxy.backends import Backend, BackendGroup, logger
from ascend_overlay.connectors.proxy.errors import BackendError, RequestError
from ascend_overlay.connectors.proxy.request import ProxyRequest


class _ClientDisconnected(Exception):
    """A write to the client failed. aiohttp's own error would be taken for the decoder's."""


async def prefill(
    session: aiohttp.ClientSession,
    group: BackendGroup,
    proxied: ProxyRequest,
    body: dict[str, Any],
    on_attempt: Callable[[Backend], None] = lambda backend: None,
) -> tuple[Backend, Any]:
    """Run a prefill, and return the server that did it and its kv_transfer_params."""
    failures: dict[Backend, str] = {}
    while backend := group.select(failures):
        on_attempt(backend)
        # One request may need several prefills, and vLLM must not see one id twice.
        own_id = f"{proxied.headers['X-Request-Id']}-{secrets.token_hex(4)}"
        headers = proxied.headers | {"X-Request-Id": own_id}
        try:
            async with (
                backend.track_request(),
                session.post(backend.url + proxied.path, json=body, headers=headers) as reply,
            ):
                data = await reply.read()
            if reply.status == 200:
                return backend, json.loads(data).get("kv_transfer_params")
            if reply.status < 500 and reply.status != 429:
                raise RequestError(reply.status, data)
            raise BackendError(f"{backend.url} answered {reply.status}: {_error_message(data)}")
        except (BackendError, ValueError, AttributeError) as error:
            failures[backend] = str(error)
            logger.warning("A prefill failed: %s", error)
    raise group.unavailable_error(failures.values())


async def forward(
    session: aiohttp.ClientSession,
    group: BackendGroup,
    request: web.Request,
    headers: dict[str, str],
    body: dict[str, Any] | None,
) -> web.StreamResponse:
    """Send a request to a server of `group`, and pass its answer on to the client."""
    failures: dict[Backend, str] = {}
    response = web.StreamResponse()
    while backend := group.select(failures):
        url = backend.url + request.path
        try:
            async with (
                backend.track_request(),
                session.request(request.method, url, json=body, headers=headers) as reply,
            ):
                kind = {"Content-Type": reply.headers.get("Content-Type", "application/json")}
                if reply.content_type != "text/event-stream":
                    return web.Response(status=reply.status, body=await reply.read(), headers=kind)
                response.headers.update(kind)
                async for data in reply.content.iter_any():
                    await _send(request, response, data)
                return response
        except _ClientDisconnected:
            return response
        except BackendError as error:
            logger.warning("A %s failed: %s", group.role, error)
            if response.prepared:  # the status is sent, so only an event can report it
                event = RequestError.from_message(503, f"The {group.role} {error}.").body
                with suppress(_ClientDisconnected):
                    await _send(request, response, b"\n\ndata: " + event + b"\n\n")
                return response
            failures[backend] = str(error)
    raise group.unavailable_error(failures.values())


async def _send(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    try:
        await response.prepare(request)
        await response.write(data)
    except ConnectionError:
        raise _ClientDisconnected from None


def _error_message(data: bytes) -> str:
    try:
        return str(json.loads(data)["error"]["message"]).rstrip(".")
    except (ValueError, KeyError, TypeError):
        return data[:200].decode(errors="replace")
