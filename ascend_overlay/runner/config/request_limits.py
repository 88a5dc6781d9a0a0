"""Rejects, in the front end, a request that would stop the engine or be sampled wrongly."""

from collections.abc import Iterable

import msgspec
import torch
from vllm import envs
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder
from vllm.v1.worker.cpu import logits_processors as limits

# More than any model's length, and it still fits int32 when the runner adds the prompt's.
_MAX_TOKENS = 2**30
# A logit that is biased, penalized and divided by the least temperature stays finite in float32.
_MAX_FACTOR = 1e9
_INT64 = range(-(2**63), 2**63)
_INT32 = range(-(2**31), 2**31)


def admit(request: EngineCoreRequest, model: ModelConfig) -> None:
    """Caps the request's token counts, and raises VLLMValidationError if it cannot be served."""
    if params := request.sampling_params:
        params.max_tokens = min(params.max_tokens, _MAX_TOKENS)
        params.min_tokens = min(params.min_tokens, _MAX_TOKENS)
    _admit_prompt_embeds(request, model)
    received = _as_the_engine_receives(request)
    if received.sampling_params:
        _check_sizes(received.sampling_params)
        _check_values(received.sampling_params, model.get_vocab_size())
    else:
        _check_step_pooling(received.pooling_params, model)
        _check_scoring(received.pooling_params)


def _as_the_engine_receives(request: EngineCoreRequest) -> EngineCoreRequest:
    """Encodes and decodes the request, without its prompt.

    Decoding checks types, and runs vLLM's checks again on what the front end has added. If it
    fails in the engine, the thread that reads all requests ends.
    """
    bare = msgspec.structs.replace(
        request, prompt_token_ids=None, prompt_embeds=None, mm_features=None
    )
    try:
        return MsgpackDecoder(EngineCoreRequest).decode(MsgpackEncoder().encode(bare))
    except (msgspec.MsgspecError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise VLLMValidationError(
            f"A value in the request has the wrong type or is out of range: {error}"
        ) from None


def _admit_prompt_embeds(request: EngineCoreRequest, model: ModelConfig) -> None:
    """Check a prompt's embeddings, and give them the one form by which caches know them."""
    name, embeds, params = "prompt_embeds", request.prompt_embeds, request.sampling_params
    is_part = any(item.modality == name for item in request.mm_features or ())
    _require(not is_part, name, "cannot be a part of a multimodal model's chat. Use completions")
    if embeds is None:
        return
    text = model.hf_text_config
    width = getattr(text, "word_embed_proj_dim", model.get_hidden_size())
    is_matrix = embeds.is_floating_point() and embeds.shape[1:] == (width,)
    _require(is_matrix, name, f"must be floats of shape [tokens, {width}]")
    for field in "prompt_logprobs", "prompt_logprob_token_ids":
        _require(getattr(params, field) is None, field, f"needs tokens, and cannot go with {name}")
    ids, is_token = request.prompt_token_ids, request.prompt_is_token_ids
    lengths = {None if each is None else len(each) for each in (ids, is_token)}
    _require(
        lengths in ({None}, {len(embeds)}),
        name,
        "takes prompt_token_ids and prompt_is_token_ids only together, with an entry for each row",
    )
    embeds = embeds.detach().to(model.dtype, memory_format=torch.contiguous_format, copy=True)
    rows = [row for row, flag in enumerate(is_token or ()) if flag]
    _require_below(model.get_vocab_size(), "prompt_token_ids", (ids[row] for row in rows))
    _require(bool(embeds.isfinite().all()), name, f"must be finite in {model.dtype}")
    # Caches hash the rows and the ids, but not which of the two counts. No row that does is NaN.
    embeds[rows] = torch.nan
    request.prompt_embeds = embeds


def _require(holds: bool, name: str, rule: str) -> None:
    if not holds:
        raise VLLMValidationError(f"{name} {rule}.", parameter=name)


def _require_below(limit: int, name: str, values: Iterable[int]) -> None:
    for value in values:
        _require(0 <= value < limit, name, f"holds the id {value}, outside 0 to {limit - 1}")


def _bad_tokens(params: SamplingParams) -> list[int]:
    return [token for word in params.bad_words_token_ids or () for token in word]


def _check_sizes(params: SamplingParams) -> None:
    """Check that the request's token lists fit the sampler's fixed tables."""
    stop_tokens = params.all_stop_token_ids if params.min_tokens else None
    for name, tokens, most in (
        ("allowed_token_ids", params.allowed_token_ids, limits.MAX_NUM_ALLOWED_TOKEN_IDS),
        ("logit_bias", params.logit_bias, limits.MAX_NUM_LOGIT_BIAS_TOKENS),
        ("stop_token_ids", stop_tokens, limits.MAX_NUM_STOP_TOKEN_IDS),
        ("bad_words", _bad_tokens(params), envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS),
    ):
        count = len(tokens or ())
        own = ", with the model's own" if tokens is stop_tokens else ""
        _require(count <= most, name, f"holds {count} tokens{own}. The limit is {most}")


def _check_values(params: SamplingParams, vocab_size: int) -> None:
    """Check that the sampling parameters fit the sampler's number types and the vocabulary."""
    if params.seed is not None:
        fits = params.seed in _INT64 and params.seed + params.n - 1 in _INT64
        _require(fits, "seed", "must be from -2**63 to 2**63 - n, as output i takes seed + i")
    _require(
        1 / _MAX_FACTOR <= params.repetition_penalty <= _MAX_FACTOR,
        "repetition_penalty",
        f"must be from {1 / _MAX_FACTOR:g} to {_MAX_FACTOR:g}",
    )
    _require(
        all(bias <= _MAX_FACTOR for bias in (params.logit_bias or {}).values()),
        "logit_bias",
        f"must hold numbers of at most {_MAX_FACTOR:g}",
    )
    for name in "logprobs", "prompt_logprobs":  # --max-logprobs may allow more
        count = getattr(params, name) or 0
        _require(count <= vocab_size, name, f"must be at most the vocabulary's size, {vocab_size}")
    # vLLM checks these against the tokenizer, which may have more tokens than the model.
    _require_below(vocab_size, "bad_words", _bad_tokens(params))


def _check_step_pooling(params: PoolingParams, model: ModelConfig) -> None:
    if params.step_tag_id is not None:
        _require_below(model.get_vocab_size(), "step_tag_id", [params.step_tag_id])
    columns = params.returned_token_ids
    if columns and columns != model.pooler_config.returned_token_ids:
        # They pick columns of the hidden states, and a classifier or projection needs them all.
        width = model.get_hidden_size()
        _require(
            params.task == "token_embed" and model.embedding_size == width,
            "returned_token_ids",
            "cannot be set for a request, as this model's head takes every column",
        )
        _require_below(width, "returned_token_ids", columns)


def _check_scoring(params: PoolingParams) -> None:
    """Check the pooling parameters that scoring and reranking use."""
    if scoring := params.late_interaction_params:
        _require(bool(scoring.query_key), "late_interaction_params", "needs a query_key")
    span = (params.extra_kwargs or {}).get("compressed_token_type_ids")
    if span is not None:
        is_pair = isinstance(span, list) and len(span) == 2
        _require(
            is_pair and all(isinstance(end, int) and end in _INT32 for end in span),
            "extra_kwargs",
            "must give compressed_token_type_ids as two positions, a start and an end",
        )
