"""Whatever a request holds, it is served rightly or fails alone, beside one that must be right."""

from collections import Counter
from math import inf

import pytest
import torch
from torch.nn import functional
from transformers import GenerationConfig

from tests.support import offline
from tests.support.agreement import assert_agrees
from tests.support.extreme_requests import (
    POOLING,
    SAMPLING,
    UNKNOWN_WORD,
    A,
    B,
    each_alone,
    mixtures,
    public_fields,
    send_together,
)
from tests.support.models import VOCABULARY, letter_tokenizer, reference_logits, tiny_model
from tests.support.pooling import reference

PROMPT, NEIGHBOUR = [A, 100, B, 200, 300], [400, 41, 42, 43, 44, 45, 46]
MAX_LEN, BATCH = 16, 15
END, MODELS_OWN_STOP = 0, 500
RAN = ("served", "failed")
USUAL = {"max_tokens": 3, "seed": 0, "output_kind": "FINAL_ONLY"}
SOUND = USUAL | {"temperature": 0, "logprobs": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extremes")
    tiny_model("qwen3-mild").save_pretrained(folder)
    GenerationConfig(eos_token_id=[END, MODELS_OWN_STOP]).save_pretrained(folder)
    tokenizer = letter_tokenizer()
    tokenizer.add_tokens([UNKNOWN_WORD])
    assert tokenizer.encode("ab" + UNKNOWN_WORD) == [A, B, VOCABULARY]
    tokenizer.save_pretrained(folder)
    return folder


def _batches(cases):
    return [cases[start : start + BATCH] for start in range(0, len(cases), BATCH)]


class TestSampling:
    @pytest.fixture(
        scope="class", params=[pytest.param("cpu", marks=pytest.mark.serving), "sim-310p"]
    )
    @classmethod
    def call(cls, request, driver, model):
        options = {
            "max_model_len": MAX_LEN,
            "max_num_batched_tokens": 64,  # so that some prompts come in two chunks
            "max_logprobs": 2 * VOCABULARY,
            "kv_cache_memory_bytes": 2**24,
            "skip_tokenizer_init": False,
            "enforce_eager": True,
            "enable_trace_replay": request.param == "cpu",  # it keeps all sampling on the host
            "reasoning_config": {"reasoning_start_str": "b", "reasoning_end_str": "c"},
        }
        with offline.engine(driver(request.param), model, **options) as call:
            assert call(offline.in_worker, _samples_on_the_card) == (request.param != "cpu")
            yield call

    @pytest.fixture
    def send(self, request, call, model):
        """Checks each case and its neighbour, and tells how each case ended."""
        exact = request.node.callspec.params["call"] == "cpu"

        def send(cases):
            endings = []
            for batch in _batches(cases):
                requests = [(NEIGHBOUR, SOUND), *((PROMPT, USUAL | case) for case in batch)]
                sound, *outcomes = call(send_together, requests)
                assert sound.refusal is None
                assert_agrees(model, [offline.answer(*sound.outputs)], exact)
                for case, outcome in zip(batch, outcomes, strict=True):
                    endings.append(_check(model, USUAL | case, outcome, 1e-3 if exact else 0.05))
            return endings

        return send

    def test_every_field_has_values(self, call):
        assert call(public_fields, pooling=False) == SAMPLING.keys()

    def test_each_value_alone_and_then_in_mixtures(self, send):
        singles = each_alone(SAMPLING)
        accepted = [case for case, end in zip(singles, send(singles), strict=True) if end in RAN]
        endings = Counter(send(mixtures(accepted, 150, seed=0)))
        assert endings["served"] > 75, endings

    def test_mixtures_of_what_bars_tokens(self, send):
        values = {
            "allowed_token_ids": [[A], [A, B], [END]],
            "bad_words": [["a"], ["aa"], ["b", "aaa"]],
            "min_tokens": [2],
            "stop_token_ids": [[A], [B]],
            "logit_bias": [{A: -inf}, {A: -3e38, B: -1e39}, {A: -1e9}, {A: 1e9}],
            "structured_outputs": [{"regex": "a+"}, {"choice": ["a", "b"]}],
            "repetition_penalty": [1e-9, 1e9],
            "temperature": [0, 0.01],
            "top_p": [1e-46],
            "min_p": [1.0],
        }
        endings = Counter(send(mixtures(each_alone(values), 90, seed=1)))
        assert endings["served"] > 45, endings
        assert endings["failed"] > 5, endings

    def test_requests_that_leave_no_token_fail(self, send):
        only_a = {"allowed_token_ids": [A]}
        cases = [
            only_a | {"bad_words": ["a"]},
            only_a | {"bad_words": ["aaa"]},  # at the third token
            only_a | {"bad_words": ["a"], "n": 2, "logprobs": 2, "prompt_logprobs": 1},
            only_a | {"stop_token_ids": [A], "min_tokens": 2},
            only_a | {"logit_bias": {A: -inf}, "temperature": 0},
            only_a | {"logit_bias": {A: -3e38}, "temperature": 0.5},
            only_a | {"structured_outputs": {"regex": "b+"}},
            {"logit_bias": dict.fromkeys(range(VOCABULARY), -inf), "top_p": 0.5, "top_k": 3},
            {"structured_outputs": {"json": {"$ref": "#"}}, "temperature": 0},
        ]
        assert send(cases) == ["failed"] * len(cases)

    def test_values_at_a_limit_are_served_and_those_past_it_are_refused(self, send):
        served = [
            {"seed": 2**63 - 2, "n": 2},
            {"seed": -(2**63)},
            {"max_tokens": 2**31 + 5},
            {"max_tokens": 2**64, "min_tokens": 2**63},
            {"repetition_penalty": 1e9, "allowed_token_ids": [A, B], "temperature": 0},
            {"repetition_penalty": 1e-9, "logit_bias": {A: 5e8, B: 1e9}, "temperature": 0.01},
        ]
        assert send(served) == ["served"] * len(served)
        refused = {
            "seed": {"seed": 2**63 - 1, "n": 2},
            "repetition_penalty": {"repetition_penalty": 1e39},
            "logit_bias": {"logit_bias": {A: inf}},
            "bad_words": {"bad_words": [UNKNOWN_WORD]},
            "logprobs": {"logprobs": VOCABULARY + 1},
            "stop_token_ids": {"stop_token_ids": list(range(1, 129)), "min_tokens": 1},
            "top_p": {"top_p": True},
        }
        for name, message in zip(refused, send(list(refused.values())), strict=True):
            assert name in message


def _samples_on_the_card(worker):
    return hasattr(worker.model_runner.sampler, "card")


def _check(model, case, outcome, tolerance):
    """Returns the refusal, or one of RAN once the tokens have been checked."""
    if outcome.refusal is not None:
        return outcome.refusal
    assert outcome.outputs[-1].finished, case
    drawn, endings = {}, {}
    for part in (part for output in outcome.outputs for part in output.outputs):
        before = drawn.get(part.index, []) if case["output_kind"] == "DELTA" else []
        drawn[part.index], endings[part.index] = [*before, *part.token_ids], part.finish_reason
    assert len(drawn) == case.get("n", 1), case
    for index, tokens in drawn.items():
        _check_tokens(model, case, tokens, endings[index], tolerance)
    return "failed" if "error" in endings.values() else "served"


def _check_tokens(model, case, tokens, ending, tolerance):
    if trace := case.get("trace_decode_token_ids"):
        assert tokens == trace[: len(tokens)], case
        return
    if ending == "length":
        assert len(tokens) == min(case["max_tokens"] or inf, MAX_LEN - len(PROMPT)), case
    if "thinking_token_budget" in case:  # its end token overrides the other parameters
        return
    logits = reference_logits(model, [*PROMPT, *tokens, 0], len(tokens) + 1).double()
    structure = case.get("structured_outputs")
    takes_the_best = (
        case.get("temperature") == 0
        or case.get("top_k") == 1
        or case.get("top_p", 1) < 1e-6
        or case.get("min_p") == 1
    )
    for step, token in enumerate(tokens):
        low, high = (
            _processed(logits[step] + e, case, tokens[:step]) for e in (-tolerance, tolerance)
        )
        assert high[token] > -inf, (case, tokens)
        if structure:
            assert token in (A, B, END, MODELS_OWN_STOP, *case.get("stop_token_ids", ())), case
            if token not in (A, B):
                assert ending != "error", (case, tokens)
                return  # the grammar has ended, and `ignore_eos` goes on without it
        else:
            # No draw favours one token over another by as much as 26, before the temperature.
            reach = 0 if takes_the_best else 26 * max(case.get("temperature", 1), 0.01)
            assert high[token] >= low.max() - 1e-6 * low.max().abs() - reach, (case, tokens)
    if ending == "error" and not structure:
        assert _processed(logits[-1], case, tokens).max() < -1e36, (case, tokens)


def _processed(logits, case, before):
    """Applies the sampling parameters as vLLM documents them, in float64."""
    barred = set(range(VOCABULARY)) - set(case.get("allowed_token_ids") or range(VOCABULARY))
    # A finished grammar may stop early.
    if len(before) < case.get("min_tokens", 0) and "structured_outputs" not in case:
        barred |= {END, MODELS_OWN_STOP, *case.get("stop_token_ids", ())}
    for word in case.get("bad_words", ()):
        *start, last = ({"a": A, "b": B}[letter] for letter in word)
        if not start or before[-len(start) :] == start:
            barred.add(last)
    logits[list(barred)] = -inf
    for token, bias in case.get("logit_bias", {}).items():
        logits[token] += bias
    seen, penalty = list({*PROMPT, *before}), case.get("repetition_penalty", 1)
    logits[seen] = torch.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
    for token, times in Counter(before).items():
        logits[token] -= case.get("frequency_penalty", 0) * times + case.get("presence_penalty", 0)
    return logits


class TestPooling:
    @pytest.fixture(scope="class", params=["cpu", pytest.param("sim-310p", marks=pytest.mark.full)])
    @classmethod
    def call(cls, request, driver, checkpoint):
        from vllm.config import PoolerConfig

        options = {
            "runner": "pooling",
            "pooler_config": PoolerConfig(tok_pooling_type="STEP"),
            "hf_overrides": {"is_matryoshka": True},
            "max_model_len": MAX_LEN,
            "max_num_batched_tokens": 64,
            "kv_cache_memory_bytes": 2**23,
            "skip_tokenizer_init": False,
        }
        with offline.engine(driver(request.param), checkpoint("qwen3-embed"), **options) as call:
            yield call

    @pytest.fixture
    def send(self, request, call, checkpoint):
        """Checks each case and its neighbour, and returns each one's refusal or output."""
        tolerance = 1e-4 if request.node.callspec.params["call"] == "cpu" else 0.05
        model = reference(checkpoint("qwen3-embed"), False)
        states, neighbours = (
            model(torch.tensor([prompt])).last_hidden_state[0] for prompt in (PROMPT, NEIGHBOUR)
        )

        def check(output, expected):
            assert output.error is None
            assert output.outputs.data.shape == expected.shape
            error = (output.outputs.data - expected).norm() / expected.norm().clamp(min=1)
            assert error < tolerance

        def send(cases):
            results, usual = [], {"task": "token_embed"}
            for batch in _batches(cases):
                requests = [(NEIGHBOUR, usual), *((PROMPT, usual | case) for case in batch)]
                sound, *outcomes = call(send_together, requests, pooling=True)
                assert sound.refusal is None
                check(*sound.outputs, _pooled(neighbours, usual))
                for case, outcome in zip(batch, outcomes, strict=True):
                    (result,) = outcome.outputs or [outcome.refusal]
                    if outcome.outputs and "late_interaction_params" not in case:
                        check(result, _pooled(states, case))
                    results.append(result)
            return results

        return send

    def test_every_field_has_values(self, call):
        assert call(public_fields, pooling=True) == POOLING.keys()

    def test_each_value_alone_and_then_in_mixtures(self, send):
        singles = each_alone(POOLING)
        results = zip(singles, send(singles), strict=True)
        accepted = [case for case, result in results if not isinstance(result, str)]
        results = send(mixtures(accepted, 150, seed=0))
        assert sum(not isinstance(result, str) for result in results) > 75

    def test_a_document_without_a_matching_query_fails_alone(self, send):
        send([{"late_interaction_params": ("cache_query", "cached", 2)}])
        document = {"late_interaction_params": ("score_doc", "cached")}
        orphan = {"late_interaction_params": ("score_doc", "never sent")}
        *failed, scored = send([orphan, document | {"dimensions": 1}, document])
        assert all("no cached query" in output.error.message for output in failed)
        # The document is the query, so each of its tokens scores 1.
        assert scored.outputs.data.item() == pytest.approx(len(PROMPT), abs=0.01)


def _pooled(states, case):
    """Applies the pooling parameters as vLLM documents them."""
    if case.get("task") == "embed":
        states = states[-1]
    else:
        states = states[:, case.get("returned_token_ids") or slice(None)]
        if "step_tag_id" in case:
            states = states[torch.tensor(PROMPT) == case["step_tag_id"]]
        if "late_chunking_params" in case:
            size = min(*case["late_chunking_params"], len(states))
            states = torch.stack([chunk.mean(0) for chunk in states.split(size)])
    states = states[..., : case.get("dimensions")]
    return functional.normalize(states, dim=-1) if case.get("use_activation", True) else states
