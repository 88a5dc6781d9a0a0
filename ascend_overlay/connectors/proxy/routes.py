"""Lists the routes of vLLM that the proxy serves, and how each asks for a prefill.

Any other route is refused. Most of them administer one server, and are not meant for clients.
"""

from collections.abc import Callable
from dataclasses import dataclass

from ascend_overlay.connectors.proxy.answers import Json

COMPLETIONS_PATH = "/v1/completions"
_DECODE_ONLY_FIELDS = (
    "stream_options",
    "max_completion_tokens",
    "best_of",
    "logprobs",
    "top_logprobs",
    "logprob_token_ids",
    "request_id",
)
_ONE_TOKEN = {"max_tokens": 1, "min_tokens": 0, "n": 1}


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    # Gives the fields that limit a request to one token. None if a decoder serves it alone.
    one_token_fields: Callable[[Json], Json] | None = None
    has_named_events: bool = False  # each event of its streams has an "event:" line

    def prefill_body(self, body: Json) -> Json:
        """Return the body that makes a prefiller compute the prompt and stop."""
        assert self.one_token_fields
        kept = {name: value for name, value in body.items() if name not in _DECODE_ONLY_FIELDS}
        return kept | self.one_token_fields(body) | {"stream": False}


def object_at(body: Json, name: str) -> Json:
    """Return a nested object, or an empty one if the field is anything else."""
    value = body.get(name)
    return value if isinstance(value, dict) else {}


ROUTES = (
    # These take kv_transfer_params, and return them.
    Route("POST", COMPLETIONS_PATH, lambda body: _ONE_TOKEN),
    Route("POST", "/v1/chat/completions", lambda body: _ONE_TOKEN),
    Route(
        "POST",
        "/v1/responses",
        lambda body: {"max_output_tokens": 1, "store": False},
        has_named_events=True,
    ),
    Route(
        "POST",
        "/v1/messages",
        lambda body: {"max_tokens": 1, "min_tokens": 0},
        has_named_events=True,
    ),
    Route("POST", "/cohere/v2/chat", lambda body: {"max_tokens": 1}),
    Route(
        "POST",
        "/inference/v1/generate",
        lambda body: {"sampling_params": object_at(body, "sampling_params") | _ONE_TOKEN},
    ),
    # These run the model, but return no kv_transfer_params.
    Route("POST", "/v1/chat/completions/batch"),
    Route("POST", "/generative_scoring"),
    Route("POST", "/v1/decisions"),
    Route("POST", "/v1/systemone"),
    # These do not run the model. The pattern keeps an id from naming another path.
    Route("GET", r"/v1/responses/{response_id:\w[\w.:-]*}", has_named_events=True),
    Route("POST", r"/v1/responses/{response_id:\w[\w.:-]*}/cancel"),
    Route("GET", "/v1/models"),
    Route("GET", "/version"),
    Route("GET", "/tokenizer_info"),
    Route("POST", "/tokenize"),
    Route("POST", "/detokenize"),
    Route("POST", "/v1/messages/count_tokens"),
    Route("POST", "/v1/completions/render"),
    Route("POST", "/v1/completions/derender"),
    Route("POST", "/v1/chat/completions/render"),
    Route("POST", "/v1/chat/completions/derender"),
    Route("POST", "/v1/responses/render"),
    Route("POST", "/v1/messages/render"),
    Route("POST", "/cohere/v2/chat/render"),
)
