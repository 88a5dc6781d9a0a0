"""Serves MooncakeLayerwiseConnector: the decoder allocates blocks, then asks for the prefill."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from aiohttp import web

from ascend_overlay.connectors.proxy.answers import BufferedResponse, ClientStream, Headers, Json
from ascend_overlay.connectors.proxy.backends import Backend
from ascend_overlay.connectors.proxy.errors import RequestError
from ascend_overlay.connectors.proxy.forwarding import Forwarder
from ascend_overlay.connectors.proxy.request import ProxyRequest, read_json_object
from ascend_overlay.connectors.transport.addresses import METASERVER_PATH, Address

# How vLLM begins a stream whose request failed before its first token.
_ERROR_EVENTS = (b'data: {"error"', b"event: error")


@dataclass
class _OpenRequest:
    request: ProxyRequest
    prefill_error: RequestError | None = None


class LayerwiseProtocol:
    """Sends a request to a decoder first, and to a prefiller when the decoder asks for it.

    A list of prompts goes to one decoder whole, as a prefill can start only once the decoder has
    allocated its blocks.
    """

    def __init__(self, forwarder: Forwarder, callbacks: Mapping[str, Address]) -> None:
        self._forwarder = forwarder
        self._callbacks = callbacks  # by the decoder's URL
        self._open_requests: dict[str, _OpenRequest] = {}

    async def complete(
        self, request: ProxyRequest, stream: ClientStream
    ) -> BufferedResponse | None:
        """Return the answer, or None after writing it to `stream`.

        When a prefill fails, the decoder either computes the prompt itself or reports an internal
        error. In place of that error the client gets the prefill's, which has the right status.
        """
        # Without a secret in the URL, any client could pose as the decoder.
        secret = secrets.token_hex(16)
        state = _OpenRequest(request)

        def params_for(decoder: Backend) -> Json:
            url = f"http://{self._callbacks[decoder.url]}{METASERVER_PATH}?call={secret}"
            return {"do_remote_prefill": True, "do_remote_decode": False, "metaserver": url}

        async def on_chunk(headers: Headers, data: bytes) -> None:
            if state.prefill_error and not stream.is_started and data.startswith(_ERROR_EVENTS):
                raise state.prefill_error
            await stream.write(headers, data)

        self._open_requests[secret] = state
        try:
            answer = await self._forwarder.decode(request, on_chunk, params_for)
        finally:
            del self._open_requests[secret]
        if state.prefill_error and answer and answer.status == 500:
            raise state.prefill_error
        return answer

    async def handle_callback(self, callback: web.Request) -> web.StreamResponse:
        """Prefill the prompt that a decoder asks for. A decoder that disconnects cancels it."""
        state = self._open_requests.get(callback.query.get("call", ""))
        if state is None:
            message = "This is for decoders, and no such request is under way."
            raise RequestError.from_message(404, message)
        params = await read_json_object(callback)
        request = _select_prompt(state.request, params.get("request_id"))
        try:
            await self._forwarder.prefill(request, params)
        except RequestError as error:
            state.prefill_error = _for_client(error)
            raise
        return web.json_response({})


def _for_client(error: RequestError) -> RequestError:
    """Begin a failure as the decoder would. A prefiller's rejection of the request stays as is."""
    if error.answer.status < 500:
        return RequestError(error.answer)
    message = f"The KV transfer failed. {error.answer.error_message()}"
    return RequestError.from_message(error.answer.status, message)


def _select_prompt(request: ProxyRequest, request_id: object) -> ProxyRequest:
    """Find the prompt that a decoder means. vLLM appends a prompt's index to the request id."""
    if len(request.prompt_list) <= 1:
        return request
    try:
        return request.for_prompt(int(str(request_id).rpartition("-")[2]))
    except (ValueError, IndexError):
        raise RequestError.from_message(404, f"The request has no prompt {request_id}.") from None
