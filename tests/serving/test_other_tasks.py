"""Models with other encoders or heads than those of `test_vision` and `test_pooling`."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from tests.serving.replays import assert_replays_like_eager_steps
from tests.serving.scenarios import CHUNK, DEVICES, case
from tests.support import harness, offline
from tests.support.agreement import MEAN_LOGPROB_ERROR, assert_matches
from tests.sweep.fixture import SAMPLING, Fixture, pool, text_request

_ON_EACH_RELEASE = {("sim-310p", "Qwen3ASR")}  # whose encoder differs between them
GENERATIVE = [
    case(device, f"{name}ForConditionalGeneration", serving=(device, name) in _ON_EACH_RELEASE)
    for name in ("Qwen3VLMoe", "Qwen3ASR", "PaddleOCRVL", "KimiK25")
    for device in DEVICES
]
POOLING = [
    case(device, name)
    for name in ("Qwen3VLForSequenceClassification", "Qwen2ForRewardModel")
    for device in DEVICES
]
CASES = GENERATIVE + POOLING
_SMALL = {"max_model_len": 400, "max_num_batched_tokens": CHUNK, "max_num_seqs": 4}
_TOWER_ATTENTION = {
    "sim-310p": "_npu_flash_attention_unpad",
    "sim-a2": "npu_fused_infer_attention_score",
}


@pytest.fixture(scope="module")
def fixtures(tmp_path_factory):
    return cache(lambda name: Fixture(name, tmp_path_factory.mktemp(name)))


def _options(device, fixture):
    """A cache of 512 tokens."""
    block_size = 64 if device == "sim-310p" else 128
    blocks = {"block_size": block_size, "num_gpu_blocks_override": 512 // block_size + 1}
    dtype = {"cpu": "float32", "sim-310p": "float16", "sim-a2": "bfloat16"}[device]
    return _SMALL | blocks | fixture.options() | {"dtype": dtype, "cudagraph_capture_sizes": [4]}


@contextmanager
def _generating(driver, device, fixture):
    with harness.load(driver(device), fixture.folder, **_options(device, fixture)) as call:

        def check(*requests):
            answers = call(offline.generate, requests, 8, **SAMPLING)
            for request, answer in zip(requests, answers, strict=True):
                assert len(answer.tokens) == 8
                assert_matches(answer, fixture.logprobs(request, answer), exact=device == "cpu")
            return answers

        yield SimpleNamespace(call=call, check=check, device=device, fixture=fixture)


def _check_preemption(llm):
    (bare,) = llm.check(llm.fixture.media_request(0, 1, seed=0))
    letters = 126 - len(bare.prompt)  # so that each ends just short of a block, and outgrows it
    llm.check(*(llm.fixture.media_request(3, letters - 3, seed) for seed in (1, 2, 3, 4)))
    assert llm.call(offline.preemptions)


def _check_graphs(llm):
    llm.call(offline.in_worker, offline.take_counters)
    llm.check(short := llm.fixture.media_request(2, 3, seed=5))
    launches = llm.call(offline.in_worker, offline.take_counters)["launches"]
    # On the A2, the two layers of the language model use the same operator.
    assert launches[_TOWER_ATTENTION[llm.device]] == (4 if llm.device == "sim-a2" else 2)
    assert_replays_like_eager_steps(llm, [short, text_request(5)], 4, **SAMPLING)


@pytest.mark.parametrize("way", GENERATIVE)
def test_chunks_prefix_cache_and_preemption_or_graphs(driver, fixtures, way):
    device, fixture = way[0], fixtures(way[1])
    with _generating(driver, device, fixture) as llm:
        across_chunks = fixture.media_request(CHUNK - 5, 5, seed=0)
        (cold,), (warm,) = llm.check(across_chunks), llm.check(across_chunks)
        assert (cold.cached_tokens, warm.cached_tokens) == (0, 128)
        (_check_preemption if device == "cpu" else _check_graphs)(llm)


@pytest.mark.full
@pytest.mark.parametrize("way", [each for each in GENERATIVE if each.id.startswith("sim")])
def test_preemption_on_a_card(driver, fixtures, way):
    with _generating(driver, way[0], fixtures(way[1])) as llm:
        _check_preemption(llm)


def _check_scores(call, device, fixture, requests):
    """Returns the cached tokens."""
    found = call(pool, requests, fixture.task)
    for request, (scores, _) in zip(requests, found, strict=True):
        expected = fixture.pooled(request)
        assert torch.tensor(scores).shape == expected.shape
        error = (torch.tensor(scores) - expected).abs().mean()
        assert error < (1e-4 if device == "cpu" else MEAN_LOGPROB_ERROR)
    return [cached for _, cached in found]


@pytest.mark.parametrize("way", POOLING)
def test_scores(driver, fixtures, way):
    device, fixture = way[0], fixtures(way[1])
    requests = [text_request(2), text_request(CHUNK + 9)]
    if fixture.medium:
        requests.append(fixture.media_request(CHUNK - 5, 5, seed=0))
    with harness.load(driver(device), fixture.folder, **_options(device, fixture)) as call:
        assert not any(_check_scores(call, device, fixture, requests))
        # A reward for every token needs every token computed.
        hit = 128 if fixture.task == "classify" else 0
        assert _check_scores(call, device, fixture, requests[-1:]) == [hit]


@pytest.mark.full
def test_a_reward_head_that_is_split_among_cards(driver, fixtures):
    fixture = fixtures("Qwen2ForRewardModel")
    options = _options("sim-a2", fixture) | {"tensor_parallel_size": 2}
    with offline.engine(driver("sim-a2"), fixture.folder, **options) as call:
        _check_scores(call, "sim-a2", fixture, [text_request(20)])
