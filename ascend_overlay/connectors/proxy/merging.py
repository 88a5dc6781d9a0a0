"""Merges the completions of a list's prompts into the answer that vLLM gives for the whole list."""

import json
from collections.abc import Sequence
from functools import partial, reduce

from multidict import CIMultiDict

from ascend_overlay.connectors.proxy.answers import (
    BufferedResponse,
    ChunkHandler,
    ClientStream,
    Headers,
    Json,
)
from ascend_overlay.connectors.proxy.errors import RequestError
from ascend_overlay.connectors.proxy.request import ProxyRequest


class CompletionMerger:
    """Gives the parts one id, numbers their choices through the list, and adds up their usage."""

    def __init__(self, request: ProxyRequest, stream: ClientStream) -> None:
        self._request = request
        self._stream = stream
        self._created: int | None = None
        self._usage_chunks: list[Json] = []
        self._complete_streams: set[int] = set()

    def merge(self, answers: Sequence[BufferedResponse]) -> BufferedResponse:
        """Merge whole answers, given in the order of their prompts."""
        parts = [self._relabel(index, _parse(each.body)) for index, each in enumerate(answers)]
        merged = _with_total_usage(parts)
        merged["choices"] = [choice for part in parts for choice in part["choices"]]
        return BufferedResponse(200, answers[0].headers, _encode(merged))

    def chunk_handler(self, index: int) -> ChunkHandler:
        """Return the handler that passes on the events of the prompt at `index`."""
        return partial(self._on_chunk, index, bytearray())

    def check_stream_complete(self, index: int) -> None:
        if index not in self._complete_streams:
            raise RequestError.from_message(503, "A decoder's stream ended early.")

    async def end_stream(self) -> None:
        """Send the total usage, if the decoders sent any, and the final event."""
        usage = _event(_with_total_usage(self._usage_chunks)) if self._usage_chunks else b""
        await self._stream.write(CIMultiDict(), usage + b"data: [DONE]\n\n")

    async def _on_chunk(self, index: int, buffer: bytearray, headers: Headers, data: bytes) -> None:
        buffer += data
        *events, buffer[:] = buffer.split(b"\n\n")
        for event in events:
            if event == b"data: [DONE]":
                self._complete_streams.add(index)
            elif event.startswith(b"data: "):
                chunk = self._relabel(index, _parse(bytes(event.removeprefix(b"data: "))))
                if chunk["choices"]:
                    await self._stream.write(headers, _event(chunk))
                else:
                    self._usage_chunks.append(chunk)
            else:  # a comment, which keeps the connection alive
                await self._stream.write(headers, bytes(event) + b"\n\n")

    def _relabel(self, index: int, part: Json) -> Json:
        # With n = 3, the choices 0, 1, 2 of the prompt at index 2 become 6, 7, 8. A decoder has
        # accepted n by now, and vLLM also takes forms such as "3" and 3.0.
        first = index * int(float(self._request.body.get("n") or 1))
        for choice in part["choices"]:
            choice["index"] += first
        part["id"] = f"cmpl-{self._request.request_id}"
        if "created" in part:
            self._created = self._created or part["created"]
            part["created"] = self._created
        if "metrics" in part:  # vLLM gives these only for a single prompt
            part["metrics"] = None
        return part


def _parse(data: bytes) -> Json:
    """Parse a completion or a chunk of one, and raise the error that came in its place."""
    try:
        part = json.loads(data)
        if "choices" in part:
            return dict(part)
        status, message = int(part["error"]["code"]), str(part["error"]["message"])
    except (ValueError, KeyError, TypeError):
        status, message = 502, f"A decoder's answer is no completion: {data[:200]!r}"
    raise RequestError.from_message(status, message)


def _with_total_usage(parts: Sequence[Json]) -> Json:
    return parts[0] | {"usage": reduce(_add_counts, (part.get("usage") or {} for part in parts))}


def _add_counts(total: Json, more: Json) -> Json:
    """Add two usage objects, including their nested details. A null counts as nothing."""
    total = dict(total)
    for name, value in more.items():
        if total.get(name) is None:
            total[name] = value
        elif isinstance(value, dict):
            total[name] = _add_counts(total[name], value)
        elif value is not None:
            total[name] += value
    return total


def _encode(part: Json) -> bytes:
    return json.dumps(part, separators=(",", ":")).encode()


def _event(chunk: Json) -> bytes:
    return b"data: " + _encode(chunk) + b"\n\n"
