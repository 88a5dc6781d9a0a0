"""Serves MooncakeLayerwiseConnector: the decoder allocates blocks, then asks for the prefill."""

from typing import Any

import aiohttp
from aiohttp import web

from ascend_overlay.connectors.proxy.backends import BackendGroup
from ascend_overlay.connectors.proxy.errors import RequestError
from ascend_overlay.connectors.proxy.forwarding import forward, prefill
from ascend_overlay.connectors.proxy.request import ProxyRequest, prefill_body, read_json_object


class LayerwiseProtocol:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        prefillers: BackendGroup,
        decoders: BackendGroup,
        metaserver: str,
    ) -> None:
        self._session, self._prefillers, self._decoders = session, prefillers, decoders
        self._metaserver = metaserver
        self._open_requests: dict[str, ProxyRequest] = {}

    async def complete(self, request: web.Request, proxied: ProxyRequest) -> web.StreamResponse:
        # Without a secret in the URL, any client could pose as the decoder.
        url = f"{self._metaserver}?call={proxied.secret}"
        params = {"do_remote_prefill": True, "do_remote_decode": False, "metaserver": url}
        body = proxied.body | {"kv_transfer_params": params}
        self._open_requests[proxied.secret] = proxied
        try:
            return await forward(self._session, self._decoders, request, proxied.headers, body)
        finally:
            del self._open_requests[proxied.secret]

    async def handle_callback(self, request: web.Request) -> web.StreamResponse:
        """Prefill the prompt that a decoder asks for. A decoder that disconnects cancels it."""
        proxied = self._open_requests.get(request.query.get("call", ""))
        if proxied is None:
            raise RequestError.from_message(
                404, "This is for decoders, and no such request is under way."
            )
        params = await read_json_object(request)
        body = prefill_body(_body_for_request_id(proxied, params.get("request_id")), params)
        await prefill(self._session, self._prefillers, proxied, body)
        return web.json_response({})


def _body_for_request_id(proxied: ProxyRequest, request_id: Any) -> dict[str, Any]:
    """Find the prompt that a decoder means. vLLM appends a prompt's index to the request id."""
    prompts = proxied.prompt_bodies
    try:
        return prompts[int(str(request_id).rpartition("-")[2]) if len(prompts) > 1 else 0]
    except (ValueError, IndexError):
        raise RequestError.from_message(404, f"The request has no prompt {request_id}.") from None
