"""Reads a client's request, and derives what is sent to the servers."""

import json
import secrets
from dataclasses import dataclass, replace
from typing import Self

from aiohttp import web
from multidict import CIMultiDict

from ascend_overlay.connectors.proxy.answers import Headers, Json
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

Prompt = str | list[int]


@dataclass
class ProxyRequest:
    """A client's request, without the fields that only the proxy may set."""

    method: str
    path: str
    headers: Headers
    body: Json
    request_id: str  # the client's X-Request-Id, or a random one

    @classmethod
    async def read(cls, request: web.Request) -> Self:
        body = await read_json_object(request) if request.method == "POST" else {}
        _drop_transfer_params(body)
        names = ("Authorization", "X-Request-Id")
        headers = CIMultiDict({n: request.headers[n] for n in names if n in request.headers})
        request_id = headers.setdefault("X-Request-Id", secrets.token_hex(16))
        result = cls(request.method, request.path, headers, body, request_id)
        if len(result.prompt_list) > MAX_PROMPTS:
            raise RequestError.from_message(
                400, f"A request may hold at most {MAX_PROMPTS} prompts."
            )
        return result

    @property
    def prompt_list(self) -> list[Prompt]:
        """Return the prompts of a completion that gives a list of them, or else an empty list."""
        prompt = self.body.get("prompt")
        if self.path != "/v1/completions" or not isinstance(prompt, list) or _is_tokens(prompt):
            return []
        return prompt

    def for_prompt(self, index: int) -> Self:
        """Return a request for one prompt of the list."""
        headers = self.headers.copy()
        headers["X-Request-Id"] = f"{self.request_id}-{index}"
        return replace(self, headers=headers, body=self.body | {"prompt": self.prompt_list[index]})

    def needs_prefiller(self) -> bool:
        """Return False if a decoder should get the request alone."""
        if self.method != "POST" or _decoder_computes_prompt(self.body):
            return False
        # vLLM may refuse any other list, or read it in a way that the proxy cannot foresee.
        prompts = self.prompt_list
        return all(isinstance(each, str) for each in prompts) or all(map(_is_tokens, prompts))

    def prefill_body(self) -> Json:
        """Return the body that makes a prefiller compute the prompt and stop."""
        kept = {name: value for name, value in self.body.items() if name not in _DECODE_ONLY_FIELDS}
        return kept | {"max_tokens": 1, "min_tokens": 0, "n": 1, "stream": False}


async def read_json_object(request: web.Request) -> Json:
    try:
        body = json.loads(await request.read())
    except web.HTTPRequestEntityTooLarge:
        message = f"A request may have at most {request.client_max_size:,} bytes."
        raise RequestError.from_message(413, message) from None
    except (ValueError, RecursionError) as error:
        raise RequestError.from_message(400, f"The body is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise RequestError.from_message(400, "The body must be a JSON object.")
    return body


def _drop_transfer_params(body: Json) -> None:
    """Remove the fields with which a client could make the servers connect to other hosts."""
    for holder in body, _object_at(body, "vllm_xargs"):
        for name in _TRANSFER_FIELDS:
            holder.pop(name, None)


def _decoder_computes_prompt(body: Json) -> bool:
    """Return True if a decoder could make no use of a prefiller's cache."""
    return bool(
        (body.get("echo") and type(body.get("logprobs")) is int)
        or body.get("prompt_logprobs") is not None
        or body.get("use_beam_search")
        or body.get("prompt_embeds")
    )


def _is_tokens(prompt: object) -> bool:
    return isinstance(prompt, list) and all(isinstance(token, int) for token in prompt)


def _object_at(body: Json, name: str) -> Json:
    value = body.get(name)
    return value if isinstance(value, dict) else {}
