"""Serves one fixture on `cpu` in float32, and says how it compares with transformers."""

import re
import traceback
from pathlib import Path

import torch

from ascend_overlay.errors import OverlayError
from tests.support import offline
from tests.sweep.fixture import SAMPLING, Fixture, pool, text_request
from tests.sweep.results import Result, Verdict

TOLERANCE = 1e-3
_NEW_TOKENS = 8
_PROMPT_LENGTHS = 3, 70, 150  # a text model's steps hold 64 tokens, so the longer are chunked


def _widen_windows(model):
    model.config.sliding_window += 1


def _scale_logits_and_widen_windows(model):
    model.lm_head.register_forward_hook(
        lambda *call: call[2] * model.config.text_config.logit_scale
    )
    _widen_windows(model.model.language_model)


def _drop_head_bias(model):
    model.lm_head.bias = None


def _drop_per_layer_embeddings(model):
    project = model.model.project_per_layer_inputs
    model.model.project_per_layer_inputs = lambda embeddings, _: project(embeddings)


def _mask_images_as_gemma_4_does(model):
    from transformers.models.gemma4.modeling_gemma4 import create_masks_for_vision_model
    from transformers.models.gemma4_unified import modeling_gemma4_unified

    modeling_gemma4_unified.create_masks_for_generate = create_masks_for_vision_model


def _round_activations(model):
    for layer in model.model.layers:
        layer.mlp.act_fn.bfloat16()


_WIDER = "vLLM widens its sliding window by one token.", _widen_windows
# What vLLM's own model code does otherwise. It counts only if transformers agrees once changed so.
_KNOWN_DIFFERENCES = {
    "ApertusForCausalLM": ("vLLM keeps xIELU's parameters in bfloat16.", _round_activations),
    "Cohere2ForCausalLM": _WIDER,
    "Cohere2MoeForCausalLM": _WIDER,
    "Cohere2VisionForConditionalGeneration": (
        "vLLM applies logit_scale, and widens its sliding window by one token.",
        _scale_logits_and_widen_windows,
    ),
    "Gemma3nForCausalLM": ("vLLM leaves out its per-layer embeddings.", _drop_per_layer_embeddings),
    "Gemma4UnifiedForConditionalGeneration": (
        "vLLM lets an image's tokens attend both ways only within a sliding window.",
        _mask_images_as_gemma_4_does,
    ),
    "PhiMoEForCausalLM": ("vLLM leaves the head's bias out of the logits.", _drop_head_bias),
}


def judge(name, folder):
    try:
        fixture = Fixture(name, folder)
    except Exception as error:
        return Result(Verdict.NO_FIXTURE, _describe(error, folder))
    try:
        worst_error = _serve(fixture)
    except OverlayError as error:
        return Result(Verdict.REFUSED, str(error).replace(str(folder), "It"))
    except Exception as error:
        verdict = Verdict.CRASHES if _is_ours(error) else Verdict.FAILS_IN_VLLM
        return Result(verdict, _describe(error, folder))
    try:
        return _compare(name, fixture, worst_error)
    except Exception as error:
        return Result(Verdict.NO_FIXTURE, _describe(error, folder))


def _compare(name, fixture, worst_error):
    if (error := worst_error()) < TOLERANCE:
        on_text_alone = fixture.is_multimodal and not fixture.medium
        return Result(Verdict.RIGHT_ON_TEXT if on_text_alone else Verdict.RIGHT)
    if name in _KNOWN_DIFFERENCES:
        difference, imitate = _KNOWN_DIFFERENCES[name]
        imitate(fixture.reference)
        if worst_error() < TOLERANCE:
            return Result(Verdict.VLLM_DIFFERS, difference)
    return Result(Verdict.WRONG, f"An error of {error:.1g}, whose cause is not known.")


def _serve(fixture):
    """Return a function that gives the largest error, against the reference as it then is."""
    options = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2**26}
    options |= {"max_model_len": 256, "max_num_batched_tokens": 64, "max_num_seqs": 4}
    if fixture.is_multimodal or fixture.task != "generate":  # which may refuse to be chunked
        options["max_num_batched_tokens"] = 256
    if fixture.reference.config.is_encoder_decoder:
        options["max_num_batched_tokens"] = 2048
    elif fixture.medium:
        options |= {"max_model_len": 1024, "max_num_batched_tokens": 1024}
    offline.start(str(fixture.folder), disable_log_stats=True, **options | fixture.options())
    requests = [text_request(length) for length in _PROMPT_LENGTHS]
    if fixture.medium:
        requests.append(fixture.media_request(6, 12, seed=0))
    if fixture.task == "generate":
        # The second time, they come from the prefix cache.
        answers = [x for _ in range(2) for x in offline.generate(requests, _NEW_TOKENS, **SAMPLING)]
        for answer in answers:  # one that ends early is our fault, and not the fixture's
            assert len(answer.tokens) == _NEW_TOKENS, f"a request ended with {answer.finish_reason}"
        pairs = list(zip(requests * 2, answers, strict=True))
        return lambda: _worst(_token_errors(fixture, *pair) for pair in pairs)
    way = offline.newest().model_config.pooler_config.seq_pooling_type
    pairs = list(zip(requests, pool(requests, fixture.task), strict=True))
    return lambda: _worst(torch.tensor(x) - fixture.pooled(asked, way) for asked, (x, _) in pairs)


def _token_errors(fixture, request, answer):
    """For each token: the error of its logprob, plus how far it is behind the best token."""
    expected = fixture.logprobs(request, answer)
    chosen = expected[range(_NEW_TOKENS), answer.tokens]
    return (chosen - torch.tensor(answer.logprobs)).abs() + expected.amax(-1) - chosen


def _worst(errors):
    return torch.cat([x.flatten() for x in errors]).abs().max().item()  # NaN, if there is one


def _is_ours(error):
    """Whether the overlay's code is nearer to where an error was raised than vLLM's is."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        folders = Path(frame.filename).parts
        if "vllm" in folders:
            return False
        if "ascend_overlay" in folders or "patches" in folders:
            return True
    return True


def _describe(error, folder):
    traceback.print_exception(error)  # into the fixture's log
    message = re.sub(r"(?<![\w.])/\S+", "…", str(error).replace(str(folder), "it"))
    return f"{type(error).__name__}: {' '.join(message.split())[:120]}"
