"""The two ways in which a request through the proxy fails."""

import json
from typing import Self

from aiohttp import web


class BackendError(Exception):
    """A server failed for a reason other than the request, so another may be tried."""


class RequestError(Exception):
    """Ends a request with an HTTP error: the proxy's own, or one that a server gave."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status = status
        self.body = body

    @classmethod
    def from_message(cls, status: int, message: str) -> Self:
        """Build an error of the proxy's own, in the form that vLLM's have."""
        kind = "BadRequestError" if status < 500 else "ServiceUnavailableError"
        error = {"message": message, "type": kind, "code": status}
        return cls(status, json.dumps({"error": error}).encode())

    def to_response(self) -> web.Response:
        return web.Response(status=self.status, body=self.body, content_type="application/json")
