"""Reads a client's request, and derives what is sent to the servers."""

import json
import secrets
from dataclasses import dataclass, field
from typing import Any, Self

from aiohttp import web

from ascend_overlay.connectors.proxy.errors import RequestError

MAX_PROMPTS = 1024
_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
_DECODE_ONLY_FIELDS = (
    "stream_options",
    "max_completion_tokens",
    "best_of",
    "logprobs",
    "top_logprobs",
    "logprob_token_ids",
)


@dataclass
class ProxyRequest:
    """A client's request, without the fields that only the proxy may set."""

    path: str
    headers: dict[str, str]
    body: dict[str, Any]
    secret: str = field(default_factory=lambda: secrets.token_hex(16))

    @classmethod
    async def read(cls, request: web.Request) -> Self:
        body = await read_json_object(request)
        # They would let a client make the servers connect to hosts of its choice.
        for holder in body, body.get("vllm_xargs"):
            for name in _TRANSFER_FIELDS if isinstance(holder, dict) else ():
                holder.pop(name, None)  # type: ignore[union-attr]
        proxied = cls(request.path, forwarded_headers(request), body)
        proxied.headers.setdefault("X-Request-Id", secrets.token_hex(16))
        if len(proxied.prompt_bodies) > MAX_PROMPTS:
            raise RequestError.from_message(
                400, f"A request may hold at most {MAX_PROMPTS} prompts."
            )
        return proxied

    @property
    def prompt_bodies(self) -> list[dict[str, Any]]:
        """Return one body for each prompt, since a prefiller's answer describes only one."""
        prompt = self.body.get("prompt")
        if isinstance(prompt, list) and prompt and all(isinstance(p, str | list) for p in prompt):
            return [self.body | {"prompt": each} for each in prompt]
        return [self.body]

    @property
    def needs_prefiller(self) -> bool:
        """Return False if the decoder would compute the whole prompt anyway."""
        body = self.body
        echoes = body.get("echo") and type(body.get("logprobs")) is int
        return not (
            echoes or body.get("prompt_logprobs") is not None or body.get("use_beam_search")
        )


def prefill_body(body: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """Turn a request's body into one that makes a prefiller compute the prompt and stop."""
    kept = {name: value for name, value in body.items() if name not in _DECODE_ONLY_FIELDS}
    one_token = {"max_tokens": 1, "min_tokens": 0, "n": 1, "stream": False}
    return kept | one_token | {"kv_transfer_params": params}


def forwarded_headers(request: web.Request) -> dict[str, str]:
    names = ("Authorization", "X-Request-Id")
    return {name: request.headers[name] for name in names if name in request.headers}


async def read_json_object(request: web.Request) -> dict[str, Any]:
    try:
        body = json.loads(await request.read())
    except web.HTTPRequestEntityTooLarge:
        limit = request.client_max_size
        raise RequestError.from_message(
            413, f"A request may have at most {limit:,} bytes."
        ) from None
    except (ValueError, RecursionError) as error:
        raise RequestError.from_message(400, f"The body is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise RequestError.from_message(400, "The body must be a JSON object.")
    return body
