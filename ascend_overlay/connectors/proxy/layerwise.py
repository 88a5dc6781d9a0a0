"""Serves MooncakeLayerwiseConnector: the decoder allocates blocks, then asks for the prefill."""

import secrets

from aiohttp import web

from ascend_overlay.connectors.proxy.answers import Answer, ClientStream, Json
from ascend_overlay.connectors.proxy.backends import Backend
from ascend_overlay.connectors.proxy.errors import RequestError
from ascend_overlay.connectors.proxy.forwarding import Forwarder
from ascend_overlay.connectors.proxy.request import ProxyRequest, read_json_object
from ascend_overlay.connectors.transport.addresses import METASERVER_PATH, Address


class LayerwiseProtocol:
    """A list goes to one decoder whole: a prefill starts only once its blocks have a target."""

    def __init__(self, forwarder: Forwarder, callback: Address) -> None:
        self._forwarder = forwarder
        self._callback = callback
        self._open_requests: dict[str, ProxyRequest] = {}

    async def complete(self, request: ProxyRequest, stream: ClientStream) -> Answer | None:
        """Return the answer, or None after writing it to `stream`."""
        # Without a secret in the URL, any client could pose as the decoder.
        secret = secrets.token_hex(16)

        def params_for(decoder: Backend) -> Json:
            url = f"http://{self._callback}{METASERVER_PATH}?call={secret}"
            return {"do_remote_prefill": True, "do_remote_decode": False, "metaserver": url}

        self._open_requests[secret] = request
        try:
            return await self._forwarder.decode(request, stream.write, params_for)
        finally:
            del self._open_requests[secret]

    async def handle_callback(self, callback: web.Request) -> web.StreamResponse:
        """Prefill the prompt that a decoder asks for. A decoder that disconnects cancels it."""
        request = self._open_requests.get(callback.query.get("call", ""))
        if request is None:
            message = "This is for decoders, and no such request is under way."
            raise RequestError.from_message(404, message)
        params = await read_json_object(callback)
        await self._forwarder.prefill(_select_prompt(request, params.get("request_id")), params)
        return web.json_response({})


def _select_prompt(request: ProxyRequest, request_id: object) -> ProxyRequest:
    """Find the prompt that a decoder means. vLLM appends a prompt's index to the request id."""
    if len(request.prompt_list) <= 1:
        return request
    try:
        return request.for_prompt(int(str(request_id).rpartition("-")[2]))
    except (ValueError, IndexError):
        raise RequestError.from_message(404, f"The request has no prompt {request_id}.") from None
