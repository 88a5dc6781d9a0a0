"""Sends requests to prefillers and decoders, and tries another server if one fails."""

import json
import secrets
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import aiohttp

from ascend_overlay.connectors.proxy.answers import BufferedResponse, ChunkHandler, Headers, Json
from ascend_overlay.connectors.proxy.backends import Backend, BackendGroup, logger
from ascend_overlay.connectors.proxy.errors import BackendError, RequestError
from ascend_overlay.connectors.proxy.headers import end_to_end_headers
from ascend_overlay.connectors.proxy.request import ProxyRequest


@dataclass
class Forwarder:
    session: aiohttp.ClientSession
    prefillers: BackendGroup
    decoders: BackendGroup

    async def prefill(
        self,
        request: ProxyRequest,
        params: Json,
        on_attempt: Callable[[Backend], None] = lambda prefiller: None,
    ) -> tuple[Backend, Json | None]:
        """Prefill one prompt, and return the server that did so and its kv_transfer_params."""
        body = request.route.prefill_body(request.body) | {"kv_transfer_params": params}
        failures: dict[Backend, str] = {}
        while prefiller := self.prefillers.select(exclude=failures):
            on_attempt(prefiller)
            # One request may need several prefills, and vLLM must not see one id twice.
            headers = request.headers.copy()
            headers["X-Request-Id"] += f"-{secrets.token_hex(4)}"
            # It names a rank of the decoder, and the prefiller may have fewer.
            headers.popall("X-data-parallel-rank", None)
            try:
                async with (
                    prefiller.track_request(),
                    self._send(prefiller, request, headers, body) as reply,
                ):
                    answer = BufferedResponse(
                        reply.status, _headers_of(reply, request), await reply.read()
                    )
                return prefiller, _transfer_params(prefiller, answer)
            except BackendError as error:
                logger.warning("A prefill failed: %s", error)
                failures[prefiller] = str(error)
        raise self.prefillers.unavailable_error(failures.values())

    async def decode(
        self,
        request: ProxyRequest,
        on_chunk: ChunkHandler,
        params_for: Callable[[Backend], Json | None] = lambda decoder: None,
    ) -> BufferedResponse | None:
        """Return a decoder's answer, or None after passing a streamed one to `on_chunk`.

        `params_for` gives the kv_transfer_params for the decoder that was picked.
        """
        failures: dict[Backend, str] = {}
        not_found: dict[Backend, BufferedResponse] = {}
        has_streamed = False
        while decoder := self.decoders.select(exclude=failures.keys() | not_found.keys()):
            body = request.body
            if params := params_for(decoder):
                body = body | {"kv_transfer_params": params}
            try:
                async with (
                    decoder.track_request(),
                    self._send(decoder, request, request.headers, body) as reply,
                ):
                    headers = _headers_of(reply, request)
                    if reply.content_type == "text/event-stream":
                        async for data in reply.content.iter_any():
                            has_streamed = True
                            await on_chunk(headers, data)
                        if not has_streamed:
                            raise BackendError(f"{decoder.url} sent an empty stream")
                        return None
                    answer = BufferedResponse(reply.status, headers, await reply.read())
                if not (answer.status == 404 and request.uses_stored_response):
                    return answer
                not_found[decoder] = answer
            except BackendError as error:
                logger.warning("A decoder failed: %s", error)
                if has_streamed:
                    raise RequestError.from_message(503, f"The decoder {error}.") from None
                failures[decoder] = str(error)
        if not_found and not failures:
            return not_found.popitem()[1]
        raise self.decoders.unavailable_error(failures.values())

    def _send(
        self, backend: Backend, request: ProxyRequest, headers: Headers, body: Json
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self.session.request(
            request.route.method,
            backend.url + request.path,
            headers=headers,
            json=body if request.route.method == "POST" else None,
            allow_redirects=False,
        )


def _headers_of(reply: aiohttp.ClientResponse, request: ProxyRequest) -> Headers:
    headers = end_to_end_headers(reply.headers)
    if "X-Request-Id" in headers:  # the server may have got it with a suffix
        headers["X-Request-Id"] = request.request_id
    return headers


def _transfer_params(prefiller: Backend, answer: BufferedResponse) -> Json | None:
    """Read a prefiller's answer. An error that the request caused is not worth another try."""
    if 400 <= answer.status < 500 and answer.status != 429:
        raise RequestError(answer)
    if answer.status != 200:
        message = answer.error_message().rstrip(".")
        raise BackendError(f"{prefiller.url} answered {answer.status}: {message}")
    try:
        params = json.loads(answer.body).get("kv_transfer_params")
    except (ValueError, AttributeError):
        raise BackendError(f"{prefiller.url} answered with no JSON object") from None
    return params if isinstance(params, dict) else None
