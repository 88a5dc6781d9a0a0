"""Drafts are verified over each kind of cache, from graphs, and on several workers."""

import pytest
from vllm.sampling_params import StructuredOutputsParams

from tests.serving.scenarios import DEVICES, case
from tests.serving.test_card_sampling import FEW
from tests.serving.test_overflow import model as overflowing  # noqa: F401
from tests.serving.test_speculation import model as letters  # noqa: F401
from tests.support import harness, offline, speculation
from tests.support.agreement import assert_agrees
from tests.support.models import random_prompts
from tests.support.speculation import NGRAM
from tests.support.stepping import Planned

OPTIONS = {"max_model_len": 200, "max_num_batched_tokens": 160, "max_num_seqs": 4}
OPTIONS |= {"speculative_config": NGRAM, "cudagraph_capture_sizes": [12]}
PROMPTS = random_prompts([30, 120, 185], seed=0)  # past a window, a block and the model's length


def _ragged_steps():
    """Return the counts of the steps in which only some of the requests have n-grams to draft."""
    offline.in_worker(speculation.restore)
    repeating = {"allowed_token_ids": [7], "max_tokens": 12}
    planned = [Planned([7] * 9, repeating), Planned([9], {"max_tokens": 4, "presence_penalty": 2})]
    return [
        step for step in speculation.counts_by_step(planned)[1:] if len(set(step["tokens"])) > 1
    ]


@pytest.mark.parametrize(
    "parts",
    [
        case("cpu", "deepseek-v3.2", full=True),
        case("sim-a2", "deepseek-v3.2", full=True),
        case("sim-310p", "ministral"),
        case("cpu", "ministral", full=True),
        case("sim-a2", "ministral", full=True),
        *(case(device, "deepseek-v3", full=True) for device in DEVICES),
        # Sinks, soft caps, and layers that read another's cache.
        *(case(device, "gpt-oss", full=True) for device in ("sim-310p", "sim-a2")),
        case("sim-a2", "gemma2", full=True),
        *(case(device, "gemma4", full=True) for device in ("cpu", "sim-a2")),
    ],
)
def test_each_kind_of_attention_verifies_drafts(driver, checkpoint, parts):
    device, model = parts[0], checkpoint(parts[1])
    with harness.load(driver(device), model, num_gpu_blocks_override=128, **OPTIONS) as call:
        answers = call(speculation.generate, PROMPTS, 18, on_device=True)
        _, accepted = call(speculation.acceptance)
        steps = call(_ragged_steps)
    assert [len(answer.tokens) for answer in answers] == [18, 18, 15]
    assert_agrees(model, answers, exact=device == "cpu")
    assert accepted > 12
    assert steps
    for step in steps if device != "cpu" else ():
        assert sum(step["launches"].values()) <= 25, step["launches"]
        assert step["synchronizations"] == 1


@pytest.mark.parametrize("parts", [case("sim-310p"), case("sim-a2", full=True)])
def test_an_overflow_fails_a_request_only_if_its_text_gets_there(driver, overflowing, parts):  # noqa: F811
    (device,), bad, good = parts, 1, 20
    prompts = random_prompts([5, 6, 7], seed=0)
    # The first is made to draw the token that overflows, and the second only has it drafted.
    forced = {"allowed_token_ids": [good, bad], "logit_bias": {good: 50}, "frequency_penalty": 2}
    options = [forced | {"max_tokens": 60}, {"max_tokens": 9}, {"max_tokens": 9}]
    options = [each | {"temperature": 0} for each in options]
    with harness.load(driver(device), overflowing, dtype="float16", **OPTIONS) as call:
        call(offline.in_worker, speculation.inject, [], None)
        plain = call(offline.generate_each, prompts, options)
        texts = zip(prompts, (plain[0].token_ids, [bad] * 9, plain[2].token_ids), strict=True)
        call(offline.in_worker, speculation.inject, list(texts), 1, True)
        drafted = call(offline.generate_each, prompts, options)
    assert [x.finish_reason for x in drafted] == ["error", "length", "length"]
    assert [x.token_ids for x in drafted] == [x.token_ids for x in plain]
    assert drafted[0].token_ids[-2:] == [good, bad]


def _with_few_tokens(settings):
    """Serve each twice, as `suffix` learns from the first. Few tokens make the text repeat."""
    prompts = random_prompts([120] * len(settings), seed=1)
    few = {"allowed_token_ids": FEW, "max_tokens": 24, "temperature": 0}
    outputs = (offline.generate_each(prompts, [few | x for x in settings]) for _ in range(2))
    return [list(x.token_ids) for each in outputs for x in each]


@pytest.mark.full
@pytest.mark.parametrize("device", DEVICES)
def test_real_lookups_give_the_text_of_a_server_without_drafts(driver, letters, device):  # noqa: F811
    settings = [{}, {"temperature": 1, "seed": 7}, {"frequency_penalty": 0.3}]
    settings += [{"structured_outputs": StructuredOutputsParams(regex="(ab[cd]){9}")}]
    options = OPTIONS | {"skip_tokenizer_init": False, "speculative_config": None}
    with harness.load(driver(device), letters, **options) as call:
        expected = call(_with_few_tokens, settings)
    for config in NGRAM, {"method": "suffix", "num_speculative_tokens": 3}:
        options["speculative_config"] = config
        with harness.load(driver(device), letters, **options) as call:
            assert call(_with_few_tokens, settings) == expected
            drafted, accepted = call(speculation.acceptance)
        assert 24 < accepted < drafted


def _scheduled_tokens(planned):
    return [step["tokens"] for step in speculation.counts_by_step(planned)[1:]]


@pytest.mark.full
def test_the_number_of_drafts_follows_the_batch_size(driver, checkpoint):
    config = NGRAM | {"num_speculative_tokens_per_batch_size": [[1, 1, 3], [2, 4, 1]]}
    options = OPTIONS | {"speculative_config": config}
    planned = [Planned([7, 7, 8] * 2 + [7] * 9, {"allowed_token_ids": [7], "max_tokens": 9})]
    with harness.load(driver("cpu"), checkpoint("qwen3"), **options) as call:
        call(offline.in_worker, speculation.inject, [(planned[0].prompt, [7] * 9)], 1)
        alone, together = (call(_scheduled_tokens, planned * count) for count in (1, 2))
    assert (alone, together) == ([[4]] * 2, [[2, 2]] * 4)


@pytest.mark.parametrize("parts", [case("cpu", "suffix"), case("sim-310p", "ngram", full=True)])
def test_two_ranks_verify_and_draft_alike(driver, checkpoint, parts):
    (device, method), model = parts, checkpoint("qwen3")
    config = {"method": method, "num_speculative_tokens": 3}
    options = OPTIONS | {"speculative_config": config, "async_scheduling": True}
    with offline.engine(driver(device), model, tensor_parallel_size=2, **options) as call:
        answers = call(speculation.generate, PROMPTS[:2], 12, on_device=method == "ngram")
        _, accepted = call(speculation.acceptance)
        if method == "suffix":  # which has those answers by now
            call(offline.in_workers, speculation.restore)
            answers += call(offline.generate, PROMPTS[:1], 12)
            assert call(speculation.acceptance)[1] - accepted >= 7
    assert_agrees(model, answers, exact=device == "cpu")
    assert accepted > 6
