from collections.abc import Callable
from typing import Any

from ascend_overlay.patching.record import Evidence, Family, Kind, Patch, Upstream, UpstreamState

_GRAMMAR = "vllm.v1.structured_output.backend_guidance:GuidanceGrammar"


def _bar_every_token(original: Callable[..., None]) -> Callable[..., None]:
    def fill_bitmask(self: Any, bitmask: Any, idx: int) -> None:
        original(self, bitmask, idx)
        if self.ll_matcher.is_error():
            bitmask[idx] = 0  # the runner fails a request that has no token left

    return fill_bitmask


def _probe() -> Evidence:
    import llguidance
    import llguidance.torch
    from vllm.v1.structured_output.backend_guidance import GuidanceGrammar

    tokenizer = llguidance.LLTokenizer("byte")
    schema = llguidance.LLMatcher.grammar_from_json_schema({"$ref": "#"})
    matcher = llguidance.LLMatcher(tokenizer, schema, log_level=0)
    grammar = GuidanceGrammar(
        ll_matcher=matcher, ll_tokenizer=tokenizer, vocab_size=tokenizer.vocab_size
    )
    bitmask = llguidance.torch.allocate_token_bitmask(1, tokenizer.vocab_size)
    grammar.fill_bitmask(bitmask, 0)
    allows = bool(bitmask.any())
    return Evidence(allows, f"a schema that nothing matches allows {'a' if allows else 'no'} token")


PATCH = Patch(
    id="guidance-errors",
    family=Family.PLATFORM,
    kind=Kind.WRAP,
    targets={f"{_GRAMMAR}.fill_bitmask": _bar_every_token},
    versions=">=0.34.0",
    reason=(
        "A schema that nothing can match, such as one that only refers to itself, gets 'Internal "
        "server error'. The failed matcher allows the end token, and then rejects it."
    ),
    remove_when="vLLM tells the client when a request's grammar fails during generation.",
    upstream=Upstream(UpstreamState.NOT_REPORTED, "0.35.0 only logs the matcher's error."),
    probe=_probe,
    indispensable=False,
)
