"""A client's request, and the forms in which it goes to the servers."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

MAX_PROMPTS = 1024
_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
_OF_DECODING = (
    "stream_options",
    "max_completion_tokens",
    "best_of",
    "logprobs",
    "top_logprobs",
    "logprob_token_ids",
)


class Rejected(Exception):
    """An answer for the client, other than the decoder's."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status, self.body = status, body

    @classmethod
    def saying(cls, status: int, message: str) -> "Rejected":
        kind = "BadRequestError" if status < 500 else "ServiceUnavailableError"
        error = {"message": message, "type": kind, "code": status}
        return cls(status, json.dumps({"error": error}).encode())

    def response(self) -> web.Response:
        return web.Response(status=self.status, body=self.body, content_type="application/json")


@dataclass
class Call:
    path: str
    headers: dict[str, str]
    body: dict[str, Any]
    name: str = field(default_factory=lambda: secrets.token_hex(16))

    @classmethod
    async def of(cls, request: web.Request) -> "Call":
        body = await read_object(request)
        # They would let a client make the servers connect to hosts of its choice.
        for holder in body, body.get("vllm_xargs"):
            for name in _TRANSFER_FIELDS if isinstance(holder, dict) else ():
                holder.pop(name, None)  # type: ignore[union-attr]
        call = cls(request.path, forwarded_headers(request), body)
        call.headers.setdefault("X-Request-Id", secrets.token_hex(16))
        if len(call.prompts) > MAX_PROMPTS:
            raise Rejected.saying(400, f"A request may hold at most {MAX_PROMPTS} prompts.")
        return call

    @property
    def prompts(self) -> list[dict[str, Any]]:
        """A body for each, as a prefiller answers with the parameters of only one."""
        prompt = self.body.get("prompt")
        if isinstance(prompt, list) and prompt and all(isinstance(p, str | list) for p in prompt):
            return [self.body | {"prompt": each} for each in prompt]
        return [self.body]

    @property
    def needs_prefiller(self) -> bool:
        """For logprobs of the prompt, and in a beam search, the decoder computes it all anyway."""
        body = self.body
        echoes = body.get("echo") and type(body.get("logprobs")) is int
        return not (
            echoes or body.get("prompt_logprobs") is not None or body.get("use_beam_search")
        )


def for_prefill(body: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in body.items() if name not in _OF_DECODING}
    one_token = {"max_tokens": 1, "min_tokens": 0, "n": 1, "stream": False}
    return kept | one_token | {"kv_transfer_params": params}


def forwarded_headers(request: web.Request) -> dict[str, str]:
    names = ("Authorization", "X-Request-Id")
    return {name: request.headers[name] for name in names if name in request.headers}


async def read_object(request: web.Request) -> dict[str, Any]:
    try:
        body = json.loads(await request.read())
    except web.HTTPRequestEntityTooLarge:
        limit = request.client_max_size
        raise Rejected.saying(413, f"A request may have at most {limit:,} bytes.") from None
    except (ValueError, RecursionError) as error:
        raise Rejected.saying(400, f"The body is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise Rejected.saying(400, "The body must be a JSON object.")
    return body
