"""Reads a client's request, and derives what is sent to the servers."""

import json
import secrets
from dataclasses import dataclass, replace
from typing import Self

from aiohttp import web

from ascend_overlay.connectors.proxy.answers import Headers, Json
from ascend_overlay.connectors.proxy.errors import RequestError
from ascend_overlay.connectors.proxy.headers import end_to_end_headers
from ascend_overlay.connectors.proxy.routes import COMPLETIONS_PATH, Route, object_at

MAX_PROMPTS = 1024
_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
_SERVER_SIDE_TOOLS = ("web_search_preview", "code_interpreter", "container", "mcp")

Prompt = str | list[int]


@dataclass
class ProxyRequest:
    """A client's request, without the fields that only the proxy may set."""

    route: Route
    path: str  # with the query
    headers: Headers
    body: Json
    request_id: str  # the client's X-Request-Id, or a random one
    uses_stored_response: bool  # which only the decoder that gave it has

    @classmethod
    async def read(cls, route: Route, request: web.Request) -> Self:
        # A POST that cancels a response has no body.
        has_body = request.body_exists or route.one_token_fields
        body = await read_json_object(request) if has_body else {}
        _drop_transfer_params(body)
        headers = end_to_end_headers(request.headers)
        headers.popall("Content-Type", None)  # the body is sent on as JSON
        request_id = headers.setdefault("X-Request-Id", secrets.token_hex(16))
        is_stored = "response_id" in request.match_info or bool(body.get("previous_response_id"))
        result = cls(route, request.rel_url.raw_path_qs, headers, body, request_id, is_stored)
        if len(result.prompt_list) > MAX_PROMPTS:
            raise RequestError.from_message(
                400, f"A request may hold at most {MAX_PROMPTS} prompts."
            )
        return result

    @property
    def prompt_list(self) -> list[Prompt]:
        """Return the prompts of a completion that gives a list of them, or else an empty list."""
        prompt = self.body.get("prompt")
        if (
            self.route.path != COMPLETIONS_PATH
            or not isinstance(prompt, list)
            or _is_tokens(prompt)
        ):
            return []
        return prompt

    def for_prompt(self, index: int) -> Self:
        """Return a request for one prompt of the list."""
        headers = self.headers.copy()
        headers["X-Request-Id"] = f"{self.request_id}-{index}"
        return replace(self, headers=headers, body=self.body | {"prompt": self.prompt_list[index]})

    def needs_prefiller(self) -> bool:
        """Return False if a decoder should get the request alone."""
        if self.route.one_token_fields is None or self.uses_stored_response:
            return False
        if _decoder_computes_prompt(self.body) or _outlasts_one_prompt(self.body):
            return False
        # vLLM may refuse any other list, or read it in a way that the proxy cannot foresee.
        prompts = self.prompt_list
        return all(isinstance(each, str) for each in prompts) or all(map(_is_tokens, prompts))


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
    extra_args = object_at(object_at(body, "sampling_params"), "extra_args")
    for holder in body, object_at(body, "vllm_xargs"), extra_args:
        for name in _TRANSFER_FIELDS:
            holder.pop(name, None)


def _decoder_computes_prompt(body: Json) -> bool:
    """Return True if a decoder could make no use of a prefiller's cache."""
    return bool(
        (body.get("echo") and type(body.get("logprobs")) is int)
        or body.get("prompt_logprobs") is not None
        or object_at(body, "sampling_params").get("prompt_logprobs") is not None
        or body.get("use_beam_search")
        or body.get("prompt_embeds")
    )


def _outlasts_one_prompt(body: Json) -> bool:
    """Return True if /v1/responses would run prompts that the proxy cannot follow.

    A background response runs after the HTTP request has ended. After a tool that the server runs,
    vLLM submits a longer prompt with the same kv_transfer_params.
    """
    tools = body.get("tools")
    return bool(body.get("background")) or any(
        isinstance(tool, dict) and tool.get("type") in _SERVER_SIDE_TOOLS
        for tool in (tools if isinstance(tools, list) else ())
    )


def _is_tokens(prompt: object) -> bool:
    return isinstance(prompt, list) and all(isinstance(token, int) for token in prompt)
