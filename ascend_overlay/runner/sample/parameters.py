"""Decides what the card can sample. Whatever a later vLLM adds goes to vLLM's own sampler."""

import copy
from functools import cache

from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.worker.cpu.sampler import CPUSampler

# The fields of SamplingParams that the card applies to the logits, each with its neutral value.
_APPLIED: dict[str, object] = {
    "temperature": 0.0,  # which also turns off top_k, top_p and min_p
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
    "logit_bias": None,
    "allowed_token_ids": None,
    "min_tokens": 0,
    "_bad_words_token_ids": None,
    "thinking_token_budget": None,
    "structured_outputs": None,
}
# Every other field of the supported releases.
_OTHERS = """
    top_k top_p min_p seed logprobs logprob_token_ids bad_words stop_token_ids _all_stop_token_ids
    _stop_token_ids_set _eos_token_id ignore_eos n stop max_tokens prompt_logprobs
    prompt_logprob_token_ids prompt_logprob_start flat_logprobs detokenize _detokenize_logprobs
    skip_special_tokens spaces_between_special_tokens include_stop_str_in_output output_kind
    stream_interval skip_clone output_text_buffer_length extra_args skip_reading_prefix_cache
    repetition_detection routed_experts_prompt_start watermarking _watermarking_skipped
    trace_decode_token_ids
"""


def server_needs_the_host(host: CPUSampler, config: VllmConfig) -> bool:
    """Return whether a flag of the server asks for what only vLLM's sampler does."""
    return bool(
        type(host) is not CPUSampler
        or host.logprobs_mode not in ("raw_logprobs", "raw_logits")
        or host.compute_nans
        or host.use_fp64_gumbel
        or host.return_sampling_mask
        or host.trace_replay_state
        or getattr(config.model_config, "masked_token_ids", None)  # from vLLM 0.35
    )


def request_needs_the_host(host: CPUSampler, slot: int, params: SamplingParams) -> bool:
    """Return whether a request asks for anything that the card does not know.

    It leaves a stripped copy of the request in the host's slot.
    """
    kind: type = type(params)
    if any(getattr(params, name) != default for name, default in _new_fields(kind).items()):
        return True
    # vLLM says whether a request needs more than the argmax. Asked about a copy without what the
    # card applies, it tells of all else that it would do to the logits.
    stripped = copy.copy(params)
    for name, neutral in _APPLIED.items():
        setattr(stripped, name, neutral)
    host.add_request(slot, stripped)
    return bool(host.needs_logits_processing[slot])


@cache
def _new_fields(kind: type[SamplingParams]) -> dict[str, object]:
    """Return the fields that no supported release has, with their defaults."""
    names = set(kind.__struct_fields__).difference(_APPLIED, _OTHERS.split())
    return {name: getattr(kind(), name) for name in names}
