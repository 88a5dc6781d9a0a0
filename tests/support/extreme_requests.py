"""Extreme values for each field of a request, and the functions that send them to an engine.

The functions run in the child of `offline.engine`.
"""

import random
from itertools import count
from math import inf, nan
from typing import NamedTuple

from tests.support import offline
from tests.support.models import VOCABULARY

A, B = 69, 70  # "a" and "b" to the letter tokenizer
UNKNOWN_WORD = "<only-in-the-tokenizer>"
_EDGES = [-(2**63) - 1, -1, 0, 1, 2**31 - 1, 2**31 + 5, 2**63 - 1, 2**63, 2**64, 1.5]
_REALS = [-inf, -1e39, -2.0, 0.0, 1e-46, 1e-38, 1e-9, 1.0, 2.0, 1e9, 3e38, 1e39, inf, nan]
_FLAGS = [False, True, "yes"]
_IDS = [[], [A], [A, A, B], [0, VOCABULARY - 1], [-1], [VOCABULARY], [2**32 + A], [1.5]]
_IDS += [list(range(128)), list(range(VOCABULARY)), [A] * 1025]
_EXTRAS = [{}, {"x": 2**64}, {"x": nan}, {"x": "\ud800"}, {1: 2}]

SAMPLING = {
    "n": [0, 2, 3, 2**31],
    "presence_penalty": _REALS,
    "frequency_penalty": _REALS,
    "repetition_penalty": _REALS,
    "temperature": _REALS,
    "watermarking": _FLAGS,
    "top_p": _REALS,
    "top_k": [*_EDGES, 128, 129, VOCABULARY, VOCABULARY + 1],
    "min_p": _REALS,
    "seed": [*_EDGES, -(2**63), -2],
    "stop": ["", "a", "\ud800", "a" * 5000, list("abcdefgh")],
    "stop_token_ids": _IDS,
    "ignore_eos": _FLAGS,
    "max_tokens": [*_EDGES, None],
    "min_tokens": [*_EDGES, 3],
    "logprobs": [*_EDGES, VOCABULARY, VOCABULARY + 1, False],
    "prompt_logprobs": [*_EDGES, VOCABULARY, VOCABULARY + 1],
    "prompt_logprob_token_ids": [[ids] * 4 for ids in _IDS],
    "prompt_logprob_start": _EDGES,
    "logprob_token_ids": _IDS,
    "flat_logprobs": _FLAGS,
    "detokenize": _FLAGS,
    "skip_special_tokens": _FLAGS,
    "spaces_between_special_tokens": _FLAGS,
    "include_stop_str_in_output": _FLAGS,
    "output_kind": ["CUMULATIVE", "DELTA", "FINAL_ONLY"],
    "stream_interval": _EDGES,
    "skip_clone": _FLAGS,
    "output_text_buffer_length": _EDGES,
    "structured_outputs": [
        {"json": {"$ref": "#"}},
        {"json": {"$ref": "#/nowhere"}},
        {"json": {"enum": []}},
        {"json": "{"},
        {"grammar": "root ::= root"},
        {"regex": ""},
        {"regex": "("},
        {"regex": "a+"},
        {"choice": []},
        {"choice": ["a", "b"]},
    ],
    "logit_bias": [
        *({A: bias} for bias in [*_REALS, -3e38]),
        *(dict.fromkeys(ids, -inf) for ids in _IDS),
        {A: 1e38, B: 2e38},
    ],
    "allowed_token_ids": _IDS,
    "extra_args": [*_EXTRAS, {"kv_transfer_params": "x"}, {"ec_transfer_params": "x"}],
    "bad_words": [[""], [" "], ["a"], ["aa"], ["a", "b"], [UNKNOWN_WORD], ["a" * 1100]],
    "skip_reading_prefix_cache": _FLAGS,
    "thinking_token_budget": _EDGES,
    "repetition_detection": [(1, 1, 2), (2**63, 0, 2**63), (2**64, 0, 2), (1, 2, 0)],
    "routed_experts_prompt_start": _EDGES,
    "trace_decode_token_ids": _IDS,
}

POOLING = {
    "use_activation": _FLAGS,
    "dimensions": [*_EDGES, 128, 129],
    "step_tag_id": [*_EDGES, A],
    "returned_token_ids": _IDS,
    "task": [None, "embed", "token_embed", "classify", "plugin", "other"],
    "requires_token_ids": _FLAGS,
    "skip_reading_prefix_cache": _FLAGS,
    "late_interaction_params": [
        ("cache_query", "query", 2**63),
        ("cache_query", "query", 0),
        ("cache_query", "", 1),
        ("score_doc", "query"),
        ("score_doc", "never sent"),
        ("other", "query"),
    ],
    "extra_kwargs": [
        *_EXTRAS,
        *({"compressed_token_type_ids": span} for span in (1, [1], [0, 2**63], ["a", "b"], [1, 2])),
    ],
    "output_kind": SAMPLING["output_kind"],
    "late_chunking_params": [(size,) for size in _EDGES],
}


def each_alone(values):
    return [{name: value} for name, options in values.items() for value in options]


def mixtures(singles, number, seed):
    """Merges two to four of the `singles` at a time, with each field as likely as any other."""
    generator, by_field = random.Random(seed), {}
    for single in singles:
        for name, value in single.items():
            by_field.setdefault(name, []).append(value)
    chosen = (generator.sample(list(by_field), generator.randint(2, 4)) for _ in range(number))
    return [{name: generator.choice(by_field[name]) for name in names} for names in chosen]


class Outcome(NamedTuple):
    refusal: str | None
    outputs: list  # vLLM's, of every step


_ids = count()


def public_fields(pooling):
    from vllm import PoolingParams, SamplingParams

    fields = (PoolingParams if pooling else SamplingParams).__struct_fields__
    return {name for name in fields if not name.startswith("_")}


def send_together(requests, pooling=False):
    """Gives an Outcome for each pair of a prompt and its options."""
    from vllm.exceptions import VLLMValidationError

    engine, outcomes = offline.newest().llm_engine, {}
    for prompt, options in requests:
        name = str(next(_ids))
        try:
            engine.add_request(name, {"prompt_token_ids": prompt}, _params(options, pooling))
            outcomes[name] = Outcome(None, [])
        except (VLLMValidationError, ValueError, TypeError) as error:
            outcomes[name] = Outcome(str(error), [])
    while engine.has_unfinished_requests():
        for output in engine.step():
            outcomes[output.request_id].outputs.append(output)
    return list(outcomes.values())


def _params(options, pooling):
    from vllm import pooling_params, sampling_params

    builders = {
        "output_kind": lambda name: sampling_params.RequestOutputKind[name],
        "structured_outputs": lambda given: sampling_params.StructuredOutputsParams(**given),
        "repetition_detection": lambda given: sampling_params.RepetitionDetectionParams(*given),
        "late_interaction_params": lambda given: pooling_params.LateInteractionParams(*given),
        "late_chunking_params": lambda given: pooling_params.LateChunkingParams(*given),
    }
    built = {name: builders[name](options[name]) for name in options.keys() & builders.keys()}
    kind = pooling_params.PoolingParams if pooling else sampling_params.SamplingParams
    return kind(**options | built)
