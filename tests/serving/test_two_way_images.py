"""Gemma 3 and 4 with pictures, whose tokens attend to each other in both directions."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

from tests.serving.replays import assert_replays_like_eager_steps
from tests.serving.scenarios import CHUNK, case
from tests.support import harness, offline
from tests.support.agreement import assert_matches
from tests.support.gemma import NO_MARKS, WITH_PICTURES, prompt, reference_logprobs
from tests.support.vision import picture

REFUSED = {("sim-310p", name) for name in WITH_PICTURES}
CASES = [
    case(device, name, serving=(device, name) == ("cpu", "gemma3-vl"))
    for name in WITH_PICTURES
    for device in ("cpu", "sim-a2")
]
OPTIONS = {
    "skip_tokenizer_init": False,
    "max_model_len": 512,
    "max_num_batched_tokens": CHUNK,
    "limit_mm_per_prompt": {"image": 2, "video": 0, "audio": 1},
    "block_size": 128,
    "num_gpu_blocks_override": 10,
}


@pytest.mark.parametrize("way", CASES)
def test_chunks_prefix_cache_and_preemption_or_graphs(driver, checkpoint, way):
    with _running(driver, checkpoint, *way) as llm:
        _check_pictures_beside_plain_text_and_where_a_chunk_would_end(llm)
        _check_a_hit_that_ends_within_a_picture(llm)
        (_check_preemption if llm.device == "cpu" else _check_graphs)(llm)
        if llm.name == "gemma4-vl":  # a sound's tokens stay causal
            sound = np.random.default_rng(0).normal(0, 0.1, 8000).astype(np.float32)
            llm.check([prompt(llm.name, 3, sound, 2, seed=80)])


@pytest.mark.full
@pytest.mark.parametrize("name", WITH_PICTURES)
def test_preemption_on_a_card(driver, checkpoint, name):
    with _running(driver, checkpoint, "sim-a2", name) as llm:
        _check_preemption(llm)


@pytest.mark.full
def test_gemma_4s_full_layers_stay_causal_when_all_share_one_cache_group(driver, checkpoint):
    options = {"disable_hybrid_kv_cache_manager": True}
    with _running(driver, checkpoint, "cpu", "gemma4-vl", **options) as llm:
        _check_pictures_beside_plain_text_and_where_a_chunk_would_end(llm)


@contextmanager
def _running(driver, checkpoint, device, name, **settings):
    model = checkpoint(name)
    with harness.load(driver(device), model, **OPTIONS | settings) as call:

        def compare(asked, answer, **options):
            expected = reference_logprobs(model, asked, answer, **options).clone()
            expected[:, list(NO_MARKS)] = -100
            assert_matches(answer, expected, exact=device == "cpu")

        def check(requests, max_tokens=6):
            answers = call(offline.generate, requests, max_tokens, logit_bias=NO_MARKS)
            for pair in zip(requests, answers, strict=True):
                compare(*pair)
            return answers

        yield SimpleNamespace(call=call, check=check, compare=compare, device=device, name=name)


def _check_pictures_beside_plain_text_and_where_a_chunk_would_end(llm):
    wide, tall = picture(330, 130, 0), picture(100, 390, 1)
    requests = [
        prompt(llm.name, CHUNK - 20, picture(90, 90, 3), 2, seed=0),
        prompt(llm.name, wide, 5, tall, 1, seed=10),
        prompt(llm.name, 9, seed=20),
        prompt(llm.name, CHUNK - 9, wide, 1, seed=30),  # whose picture is already encoded
    ]
    answers = llm.check(requests)
    if llm.device == "cpu":
        with pytest.raises(AssertionError):
            llm.compare(requests[0], answers[0], two_way=False)


def _check_a_hit_that_ends_within_a_picture(llm):
    first, second = (prompt(llm.name, 240, picture(90, 90, seed), 2, seed=40) for seed in (4, 5))
    answers = [llm.check([request])[0] for request in (first, first, second)]
    text_alone = 128 if llm.name == "gemma3-vl" else 0  # Gemma 4's local blocks have 256 tokens
    assert [answer.cached_tokens for answer in answers[:2]] == [0, 256]
    assert answers[2].cached_tokens <= text_alone


def _check_preemption(llm):
    before = llm.call(offline.preemptions)
    length = 80 if llm.name == "gemma3-vl" else 54  # so that each ends just short of a block
    requests = [prompt(llm.name, length, picture(90, 90, 6), 2, seed=50 + 5 * n) for n in range(4)]
    llm.check(requests, 10)
    assert llm.call(offline.preemptions) > before


def _check_graphs(llm):
    requests = [prompt(llm.name, 2, picture(90, 90, 9), 3, seed=60), prompt(llm.name, 5, seed=70)]
    # Outside the graph, vLLM also looks up Gemma 4's per-layer embeddings, and caps its logits.
    more_launches = 8 * (llm.name == "gemma4-vl")
    assert_replays_like_eager_steps(llm, requests, 4, more_launches, logit_bias=NO_MARKS)
    # The fused operator is documented for Gemma 3 27B's heads, and not for Gemma 4's.
    expected = "npu_fused_infer_attention_score" if llm.name == "gemma3-vl" else "torch"
    assert llm.call(offline.in_worker, _two_way_kernel) == expected


def _two_way_kernel(worker):
    return worker.model_runner.resolver.names()["two_way"]


@pytest.mark.parametrize("flag", ["pipeline_parallel_size", "long_prefill_token_threshold"])
def test_flags_that_would_cut_or_hide_a_picture_are_refused(driver, checkpoint, flag):
    with (
        pytest.raises(Exception, match=f"attend both ways.*--{flag.replace('_', '-')}"),
        harness.load(driver("cpu"), checkpoint("gemma3-vl"), **OPTIONS, **{flag: 2}),
    ):
        pass


@pytest.mark.parametrize(("device", "name"), sorted(REFUSED))
def test_the_310p_refuses_them(driver, checkpoint, device, name):
    expected = {"gemma3-vl": "vLLM bars from float16", "gemma4-vl": "head size is 512"}[name]
    with (
        pytest.raises(Exception, match=expected),
        harness.load(driver(device), checkpoint(name), **OPTIONS),
    ):
        pass
