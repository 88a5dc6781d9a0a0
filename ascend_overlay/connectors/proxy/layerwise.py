"""The layerwise protocol: the decoder first, which calls back when it has blocks for a prompt."""

from typing import Any

import aiohttp
from aiohttp import web

from ascend_overlay.connectors.proxy.backends import Fleet
from ascend_overlay.connectors.proxy.call import Call, Rejected, for_prefill, read_object
from ascend_overlay.connectors.proxy.forwarding import prefill, relay


class LayerwiseProtocol:
    def __init__(
        self, session: aiohttp.ClientSession, prefillers: Fleet, decoders: Fleet, metaserver: str
    ) -> None:
        self._session, self._prefillers, self._decoders = session, prefillers, decoders
        self._metaserver = metaserver
        self._calls: dict[str, Call] = {}

    async def complete(self, request: web.Request, call: Call) -> web.StreamResponse:
        # The name in the URL is a secret, or any client could pose as the decoder.
        url = f"{self._metaserver}?call={call.name}"
        params = {"do_remote_prefill": True, "do_remote_decode": False, "metaserver": url}
        body = call.body | {"kv_transfer_params": params}
        self._calls[call.name] = call
        try:
            return await relay(self._session, self._decoders, request, call.headers, body)
        finally:
            del self._calls[call.name]

    async def call_back(self, request: web.Request) -> web.StreamResponse:
        """If the decoder gives the request up, it hangs up, which cancels this and the prefill."""
        call = self._calls.get(request.query.get("call", ""))
        if call is None:
            raise Rejected.saying(404, "This is for decoders, and no such request is under way.")
        params = await read_object(request)
        body = for_prefill(_prompt_meant(call, params.get("request_id")), params)
        await prefill(self._session, self._prefillers, call, body)
        return web.json_response({})


def _prompt_meant(call: Call, request_id: Any) -> dict[str, Any]:
    """vLLM ends the id of each prompt of a list in its number."""
    prompts = call.prompts
    try:
        return prompts[int(str(request_id).rpartition("-")[2]) if len(prompts) > 1 else 0]
    except (ValueError, IndexError):
        raise Rejected.saying(404, f"The request has no prompt {request_id}.") from None
