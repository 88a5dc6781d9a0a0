"""Drafts change no output, whatever a request asks for, and a step with them stays lean."""

from collections import Counter
from unittest import mock

import numpy as np
import pytest
from transformers import GenerationConfig
from vllm.sampling_params import StructuredOutputsParams as Grammar

from tests.serving.scenarios import case
from tests.serving.test_card_sampling import (
    EVERYTHING,
    FEW,
    FILTERED,
    KINDS,
    ON_HOST,
    OPTIONS,
    _add_a_processor_that_the_card_does_not_know,
)
from tests.support import harness, offline, speculation
from tests.support.agreement import assert_agrees
from tests.support.extreme_requests import A, B
from tests.support.models import letter_tokenizer, random_prompts, reference_logits, tiny_model
from tests.support.speculation import NGRAM
from tests.support.stepping import Planned, serve

MAX_LEN = OPTIONS["max_model_len"]
SPECULATING = OPTIONS | {"speculative_config": NGRAM, "cudagraph_capture_sizes": [8, 32]}
SPECULATING |= {"enable_prefix_caching": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("letters")
    tiny_model("qwen3-mild").save_pretrained(folder)
    GenerationConfig(eos_token_id=0).save_pretrained(folder)
    letter_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(
    scope="module",
    params=[
        case("cpu", "sync", serving=True),
        case("cpu", "async", full=True),
        case("sim-310p", "async"),
        case("sim-310p", "sync", full=True),
        case("sim-a2", "sync", full=True),
        case("sim-a2", "async", full=True),
    ],
)
def call(request, driver, model):
    device, mode = request.param
    options = SPECULATING | {"async_scheduling": mode == "async"}
    with harness.load(driver(device), model, **options) as call:
        if device != "cpu":
            call(offline.in_worker, _add_a_processor_that_the_card_does_not_know)
        call(_compile_grammars_at_once)

        def on_device(*args, **kwargs):
            return call(*args, **kwargs)

        on_device.is_host = device == "cpu"
        yield on_device


def _compile_grammars_at_once():
    scheduler = offline.newest().llm_engine.engine_core.engine_core.scheduler
    scheduler.structured_output_manager._use_async_grammar_compilation = False


def _with_and_without(planned, accuracy=0.75):
    """Return the outputs with no drafts and with injected ones, and the tokens accepted."""
    offline.newest().reset_prefix_cache()
    offline.in_worker(speculation.inject, [], None)
    plain = [x.outputs[0] for x in serve(planned)]
    offline.newest().reset_prefix_cache()
    texts = [(each.prompt, x.token_ids) for each, x in zip(planned, plain, strict=True)]
    offline.in_worker(speculation.inject, texts, accuracy, True)
    before = speculation.acceptance()[1]
    drafted = [x.outputs[0] for x in serve(planned)]
    return plain, drafted, speculation.acceptance()[1] - before


def _tokens(outputs):
    return [list(output.token_ids) for output in outputs]


def test_greedy_output_is_transformers_across_blocks_and_up_to_the_models_length(call, model):
    prompts = random_prompts([1, 110, 127, MAX_LEN - 21, MAX_LEN - 2], seed=0)
    _, accepted = call(speculation.acceptance)
    answers = call(speculation.generate, prompts, 30, on_device=True)
    assert [len(x.tokens) for x in answers] == [30, 30, 30, 21, 2]
    assert_agrees(model, answers, exact=call.is_host)
    assert call(speculation.acceptance)[1] - accepted > 30


def test_blocks_that_drafts_filled_serve_a_later_prompt(call, model):
    (first,) = call(speculation.generate, random_prompts([115], seed=1), 14, on_device=True)
    # Its one new token is padded with drafts by the scheduler.
    (second,) = call(offline.generate, [first.prompt + first.tokens], 6)
    assert second.cached_tokens == 128
    assert_agrees(model, [second], exact=call.is_host)


def test_every_kind_of_request_gets_the_same_tokens_through_chunks_and_preemptions(call):
    # Eight blocks hold these prompts, but not their outputs too. Few tokens make rules matter.
    few = KINDS["allowed_token_ids"] | {"frequency_penalty": 0.1}
    options = [few | each for each in KINDS.values()]
    options += [EVERYTHING | {"structured_outputs": None}, EVERYTHING | ON_HOST | FILTERED]
    options += [few | FILTERED | KINDS["repetition"], few | {"temperature": 1.0, "min_p": 0.3}]
    options[-3]["structured_outputs"] = Grammar(regex="[a-d]{24}")
    prompts = [[*prompt, *FEW, B] for prompt in random_prompts([110] * len(options), seed=0)]
    planned = [
        Planned(prompt, each | {"max_tokens": 24, "seed": 3})
        for prompt, each in zip(prompts, options, strict=True)
    ]
    before = call(offline.preemptions)
    plain, drafted, accepted = call(_with_and_without, planned)
    assert _tokens(drafted) == _tokens(plain)
    assert all(len(tokens) == 24 for tokens in _tokens(plain))
    assert accepted > 8 * len(planned)
    assert call(offline.preemptions) > before


def test_logprobs_are_those_of_each_tokens_own_row(call):
    options = [
        {"logprobs": 3},
        {},
        {"logprobs": 1, "prompt_logprobs": 1},
        {"logprobs": 2} | ON_HOST,
    ]
    prompts = random_prompts([5, 9, 1, 7], seed=3)  # with no near tie between two tokens
    planned = [
        Planned(prompt, each | KINDS["allowed_token_ids"] | {"max_tokens": 12}, arrives)
        for arrives, (prompt, each) in enumerate(zip(prompts, options, strict=True))
    ]
    plain, drafted, accepted = call(_with_and_without, planned)
    assert _tokens(drafted) == _tokens(plain)
    assert accepted > 10
    for ours, theirs in zip(drafted, plain, strict=True):
        rows = zip(ours.token_ids, ours.logprobs or (), theirs.logprobs or (), strict=False)
        for token, found, expected in rows:
            assert found[token].logprob == pytest.approx(expected[token].logprob, abs=0.02)
        assert len(ours.logprobs or ()) == len(theirs.logprobs or ())


def test_a_stop_token_among_accepted_drafts_ends_the_request(call):
    options = {"structured_outputs": Grammar(regex="a{5}"), "ignore_eos": False, "max_tokens": 20}
    plain, drafted, accepted = call(_with_and_without, [Planned([7, 8], options)], 1)
    assert _tokens(drafted) == _tokens(plain) == [[A] * 5 + [0]]
    assert accepted >= 3


def test_only_a_row_that_is_kept_can_fail_its_request(call):
    stuck = {"allowed_token_ids": [A], "bad_words": ["aaaaa"]}
    # Nothing can follow a "b", which is every wrong draft here.
    sound = {"allowed_token_ids": [A, B], "bad_words": ["ba", "bb"], "logit_bias": {A: 50}}
    planned = [Planned([7 + n], x | {"max_tokens": 16}) for n, x in enumerate((stuck, sound))]
    plain, drafted, _ = call(_with_and_without, planned, 0.5)
    assert [x.finish_reason for x in drafted] == ["error", "length"]
    assert _tokens(drafted) == _tokens(plain) == [[A] * 4, [A] * 16]


def _with_a_scheduler_that_never_asks_for_drafts(planned):
    executor = offline.newest().llm_engine.engine_core.engine_core.model_executor
    with mock.patch.object(executor, "take_draft_token_ids", return_value=None):
        return _with_and_without(planned, 1)


def test_no_draft_stands_under_masks_that_were_made_without_it(call):
    # vLLM 0.34 makes those for a request that sat out the step before.
    options = {"structured_outputs": Grammar(regex="(ab){9}"), "max_tokens": 8}
    _, drafted, accepted = call(
        _with_a_scheduler_that_never_asks_for_drafts, [Planned([7], options)]
    )
    assert (_tokens(drafted), accepted) == ([[A, B] * 4], 0)


def _draws(prompt, text, count):
    offline.in_worker(speculation.inject, [(prompt, text)], 1, True)
    before = speculation.acceptance()
    options = {"temperature": 1.0, "allowed_token_ids": FEW[:2], "max_tokens": 4}
    outputs = offline.generate_each([prompt] * count, [options | {"seed": n} for n in range(count)])
    return Counter(tuple(x.token_ids) for x in outputs), speculation.acceptance()[1] - before[1]


def test_texts_are_drawn_with_the_models_probabilities_whatever_is_drafted(call, model):
    prompt, count = [7, 8, 9], 480 if call.is_host else 160
    texts = [tuple(FEW[int(bit)] for bit in f"{number:04b}") for number in range(16)]
    expected = []
    for text in texts:
        logprobs = reference_logits(model, [*prompt, *text], 4)[:, FEW[:2]].log_softmax(-1)
        expected.append(count * float(logprobs[range(4), np.array(text) - A].sum().exp()))
    found, accepted = call(_draws, prompt, texts[np.argmin(expected)], count)
    statistic = sum((found[x] - mean) ** 2 / mean for x, mean in zip(texts, expected, strict=True))
    assert statistic < 37.7  # which chance exceeds once in 1,000, with 15 degrees of freedom
    assert count / 10 < accepted < 2 * count


def _count_drafts(prompt):
    """Return vLLM's counts, and those of the n-grams that its text holds."""
    offline.in_worker(speculation.restore)
    names = "draft_tokens", "accepted_tokens", "drafts"
    before = speculation.acceptance(names)
    (answer,) = offline.generate([prompt], 30, allowed_token_ids=FEW, frequency_penalty=0.5)
    counted = [now - then for now, then in zip(speculation.acceptance(names), before, strict=True)]
    text, known, drafted, accepted, steps = prompt + answer.tokens, len(prompt) + 1, 0, 0, 0
    while known < len(text):
        ends = [n for n in range(2, known) if text[n - 2 : n] == text[known - 2 : known]]
        drafts = text[ends[-1] : known][:3] if ends else []
        right = np.cumprod([x == y for x, y in zip(drafts, text[known:], strict=False)]).sum()
        drafted, accepted, known = drafted + len(drafts), accepted + right, known + 1 + int(right)
        steps += bool(drafts)
    return counted, [drafted, accepted, steps]


def test_the_metrics_count_real_drafts_and_no_padding(call):
    (drafted, accepted, steps), expected = call(_count_drafts, [7, 8, 9])
    assert (drafted, steps) == (expected[0], expected[2])
    assert 0 < expected[1] <= accepted <= expected[1] + 3  # some may lie past max_tokens


def _decode_steps(options, on_device):
    prompts = random_prompts([3, 4, 5], seed=4)
    planned = [Planned(prompt, options | {"max_tokens": 10}) for prompt in prompts]
    texts = [(x.prompt_token_ids, x.outputs[0].token_ids) for x in serve(planned)]
    offline.in_worker(speculation.inject, texts, 0.75, on_device)
    wrapper = offline.in_worker(lambda worker: worker.model_runner.model)
    with mock.patch.object(wrapper, "run", wraps=wrapper.run) as eager:
        _, *steps = speculation.counts_by_step(planned)
    assert eager.call_count == 1, "more than the prefill ran eagerly"
    return [step for step in steps if set(step["tokens"]) == {4}]


@pytest.mark.parametrize("on_device", [False, True], ids=["host-drafts", "card-drafts"])
@pytest.mark.parametrize(
    "options", [{}, FILTERED | KINDS["repetition"] | {"seed": 1}], ids=["greedy", "penalised"]
)
def test_a_step_is_replayed_with_one_wait_and_at_most_25_launches(call, options, on_device):
    steps = call(_decode_steps, options, on_device)
    assert len(steps) >= 3
    for step in () if call.is_host else steps:
        assert sum(step["launches"].values()) <= 25, step["launches"]
        assert step["synchronizations"] == 1
        assert any("paged_attention" in name for name in step["replayed"])
