"""Turns away, in the front end, a request that would make vLLM's host sampler kill the engine."""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.cpu import logits_processors as limits


def check_sampling_params(params: Any) -> None:
    if not isinstance(params, SamplingParams):
        return
    held_back = params.all_stop_token_ids if params.min_tokens else None
    for name, tokens, most in (
        ("allowed_token_ids", params.allowed_token_ids, limits.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", params.logit_bias, limits.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("stop_token_ids", held_back, limits.MAX_NUM_STOP_TOKEN_IDS),
    ):
        if tokens and len(tokens) > most:
            raise VLLMValidationError(
                f"{name} holds {len(tokens)} tokens. Send at most {most}.", parameter=name
            )
