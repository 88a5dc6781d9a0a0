"""Answers on their way to the client, whole or streamed."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from aiohttp import web
from multidict import CIMultiDict

Json = dict[str, Any]
Headers = CIMultiDict[str]
# Takes the headers of a streamed answer, and its next bytes.
ChunkHandler = Callable[[Headers, bytes], Awaitable[None]]


@dataclass
class BufferedResponse:
    """An HTTP response that was read in full."""

    status: int
    headers: Headers
    body: bytes

    @classmethod
    def error(cls, status: int, message: str) -> Self:
        """Build the proxy's own error, in a form that OpenAI's and Anthropic's clients read."""
        kind = "BadRequestError" if status < 500 else "ServiceUnavailableError"
        body = {"type": "error", "error": {"message": message, "type": kind, "code": status}}
        headers = CIMultiDict({"Content-Type": "application/json"})
        return cls(status, headers, json.dumps(body).encode())

    def error_message(self) -> str:
        try:
            return str(json.loads(self.body)["error"]["message"])
        except (ValueError, KeyError, TypeError):
            return self.body[:200].decode(errors="replace")

    def to_response(self) -> web.Response:
        return web.Response(status=self.status, headers=self.headers, body=self.body)


class ClientDisconnected(Exception):
    """A write to the client failed. aiohttp's own error would be taken for the decoder's."""


class ClientStream:
    """A stream of server-sent events to the client. The status goes out with the first write."""

    def __init__(self, request: web.Request) -> None:
        self._request = request
        self._lock = asyncio.Lock()  # the prompts of a list write concurrently
        self.response = web.StreamResponse()

    @property
    def is_started(self) -> bool:
        return self.response.prepared

    async def write(self, headers: Headers, data: bytes) -> None:
        """Send `data`. Only the first call's headers are used."""
        try:
            async with self._lock:
                if not self.is_started:
                    self.response.headers.extend(headers)
                    await self.response.prepare(self._request)
                await self.response.write(data)
        except ConnectionError:
            raise ClientDisconnected from None

    async def write_error(self, error: BufferedResponse, is_named: bool) -> None:
        """Report an error as the last event, since the status has been sent."""
        data = BufferedResponse.error(error.status, error.error_message()).body
        event = (b"event: error\n" if is_named else b"") + b"data: " + data
        with suppress(ClientDisconnected):
            # The blank line ends an event that the decoder may have left incomplete.
            await self.write(error.headers, b"\n\n" + event + b"\n\n")
