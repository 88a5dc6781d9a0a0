"""Selects the HTTP headers that pass through the proxy."""

from multidict import CIMultiDict, CIMultiDictProxy

from ascend_overlay.connectors.proxy.answers import Headers

_OF_THE_CONNECTION = {
    "connection",
    "expect",
    "host",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
}
# aiohttp decompresses what it reads, and the proxy rewrites bodies.
_OF_THE_ENCODING = {"accept-encoding", "content-encoding", "content-length"}


def end_to_end_headers(headers: CIMultiDictProxy[str]) -> Headers:
    """Copy the headers of a request or an answer, except those that concern only one hop."""
    listed = ",".join(headers.getall("Connection", [])).lower().replace(" ", "").split(",")
    dropped = _OF_THE_CONNECTION | _OF_THE_ENCODING | set(listed)
    return CIMultiDict(
        (name, value) for name, value in headers.items() if name.lower() not in dropped
    )
