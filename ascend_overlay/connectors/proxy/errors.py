"""The ways in which a request through the proxy fails."""

from typing import Self

from ascend_overlay.connectors.proxy.answers import BufferedResponse


class BackendError(Exception):
    """A server failed for a reason other than the request, so another may be tried."""


class RequestError(Exception):
    """Ends a request with an HTTP error: the proxy's own, or one that a server gave."""

    def __init__(self, answer: BufferedResponse) -> None:
        self.answer = answer

    @classmethod
    def from_message(cls, status: int, message: str) -> Self:
        return cls(BufferedResponse.error(status, message))
