"""Turns away, in the front end, a request that would make vLLM's host sampler kill the engine."""

from typing import Any

from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.cpu import logits_processors as limits


def check_sampling_params(params: Any) -> None:
    if not isinstance(params, SamplingParams):
        return
    held_back = params.all_stop_token_ids if params.min_tokens else None
    bad_tokens = [token for word in params.bad_words_token_ids or () for token in word]
    for name, tokens, most in (
        ("allowed_token_ids", params.allowed_token_ids, limits.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", params.logit_bias, limits.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("stop_token_ids", held_back, limits.MAX_NUM_STOP_TOKEN_IDS),
        ("bad_words", bad_tokens, envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS),
    ):
        if tokens and len(tokens) > most:
            own = ", with the model's own" if tokens is held_back else ""
            raise VLLMValidationError(
                f"{name} holds {len(tokens)} tokens{own}. The limit is {most}.", parameter=name
            )
