"""A hybrid verifies drafts, and goes on from the state of the last one that it accepted."""

from importlib import metadata

import numpy as np
import pytest

from tests.serving.replays import MAX_LAUNCHES, stop_watching, watch
from tests.serving.scenarios import case, running
from tests.support import drafts, harness, offline, speculation
from tests.support.agreement import assert_agrees
from tests.support.models import random_prompts

CASES = [
    case("cpu", "qwen3.5", "mtp", "async", serving=True),
    case("cpu", "granite", "ngram", "sync"),
    case("sim-a2", "granite", "ngram", "sync", full=True),
    case("sim-310p", "qwen3.5", "mtp", "async", full=True),
    case("sim-a2", "qwen3-next", "mtp", "async", full=True),
    case("sim-310p", "granite", "ngram", "no-caching", full=True),
    case("cpu", "qwen3-next", "mtp", "no-caching", full=True),
]


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, checkpoint, tmp_path_factory):
    device, name, method, mode = request.param
    if method == "mtp":
        model, config = drafts.save_pair(method, name, tmp_path_factory.mktemp(name))
    else:
        model, config = checkpoint(name), speculation.NGRAM
    block_size = {"cpu": 16, "sim-310p": 64, "sim-a2": 128}[device]
    options = {
        "speculative_config": config | {"num_speculative_tokens": 3},
        "async_scheduling": mode == "async",
        "enable_prefix_caching": mode != "no-caching",
        "block_size": block_size,
        "max_model_len": 2 * block_size + 8,
        "num_gpu_blocks_override": 64,
        "cudagraph_capture_sizes": [16],
    }
    # By default, vLLM 0.35 caches a request's last decoded checkpoint, and 0.34 none.
    if mode == "sync" or (mode == "async" and metadata.version("vllm").startswith("0.34")):
        options["prefix_cache_retention_interval"] = block_size
    with running(driver(device), device, name, model, harness.load, **options) as llm:
        llm.block_size, llm.caching = block_size, mode != "no-caching"
        llm.passes = 4 if method == "mtp" else 1
        yield llm


def _with_injected_drafts(prompts, max_tokens, accuracy):
    """Return the answers, the tokens drafted and accepted, and those that a draft could know.

    Where rounding decides a tie otherwise than without drafts, all later drafts are wrong.
    """
    offline.in_workers(speculation.inject, [], None)
    plain = offline.generate(prompts, max_tokens)
    offline.newest().reset_prefix_cache()
    offline.in_workers(speculation.inject, [(x.prompt, x.tokens) for x in plain], accuracy)
    before = speculation.acceptance()
    answers = offline.generate(prompts, max_tokens)
    same = (np.equal(x.tokens, y.tokens) for x, y in zip(plain, answers, strict=True))
    known = sum(each.cumprod().sum() for each in same)
    return answers, *np.subtract(speculation.acceptance(), before), known


def test_a_warm_prefix_cache_is_right_after_drafts_have_filled_its_blocks(llm):
    """The drafts meet a block's end at each of their places, and are rejected around it."""
    size = llm.block_size
    prompts = random_prompts([size - 2, size - 3, size - 4, size - 7], seed=1)
    for accuracy in 0.75, 1.0:
        answers, drafted, accepted, known = llm.call(_with_injected_drafts, prompts, 12, accuracy)
        assert_agrees(llm.model, answers, exact=llm.device == "cpu")
        assert known > 24  # of 48
        assert known / 3 < accepted < 0.8 * drafted if accuracy < 1 else accepted > 0.6 * known
        warm = llm.check([x.prompt + x.tokens for x in answers], 3)
        assert [x.cached_tokens for x in warm] == [size * llm.caching] * len(warm)


def test_short_prompts_and_the_end_of_the_context(llm):
    limit = 2 * llm.block_size + 8
    answers = llm.call(speculation.generate, random_prompts([1, 2, 4, limit - 9], seed=2), 12)
    assert_agrees(llm.model, answers, exact=llm.device == "cpu")
    assert [len(x.tokens) for x in answers] == [12, 12, 12, 9]


def _leave_room_for(count):
    """Take blocks from the pool, until so many requests of one block fit, or give them back."""
    manager = offline.newest().llm_engine.engine_core.engine_core.scheduler.kv_cache_manager
    pool, groups = manager.block_pool, len(manager.coordinator.single_type_managers)
    pool.free_blocks(vars(pool).pop("taken", []))
    if count:
        wanted = count * (1 + 4 * (groups - 1))  # a state has three spare blocks
        pool.taken = pool.get_new_blocks(pool.get_num_free_blocks() - wanted)


def _generate_in_a_small_cache(prompts, max_tokens):
    plain = speculation.generate(prompts, max_tokens, None)
    offline.newest().reset_prefix_cache()
    offline.in_workers(speculation.inject, [(x.prompt, x.tokens) for x in plain])
    before = offline.preemptions()
    _leave_room_for(len(prompts))
    answers = offline.generate(prompts, max_tokens)
    _leave_room_for(0)
    return answers, offline.preemptions() - before


def test_preemption(llm):
    room = 8 + llm.block_size // 8  # so that all are admitted before one needs its second block
    prompts = random_prompts([llm.block_size - room] * 3, seed=3)
    answers, preemptions = llm.call(_generate_in_a_small_cache, prompts, room + 10)
    assert preemptions
    assert_agrees(llm.model, answers, exact=llm.device == "cpu")


def _two_turns(first, second):
    """Stream two inputs into one request. The first turn ends among accepted drafts."""
    from vllm import SamplingParams
    from vllm.v1.request import Request, RequestStatus

    core = offline.newest().llm_engine.engine_core.engine_core
    speculation.generate([first], 8, accuracy=1)

    def turn(tokens):
        params = SamplingParams(temperature=0, logprobs=0, max_tokens=3, ignore_eos=True)
        hasher = core.request_block_hasher
        core.add_request(Request("s", tokens[:], params, None, block_hasher=hasher, resumable=True))
        outputs = []
        while not (outputs and outputs[-1].finish_reason is not None):
            by_client, has_run = core.step_fn()
            core.post_step(has_run)
            outputs += [output for each in (by_client or {}).values() for output in each.outputs]
        logprobs = [float(row[0]) for output in outputs for row in output.new_logprobs.logprobs]
        return [token for output in outputs for token in output.new_token_ids], logprobs

    turn(first)
    tokens, logprobs = turn(second)
    text = list(core.scheduler.requests["s"].all_token_ids)
    core.scheduler.finish_requests("s", RequestStatus.FINISHED_ABORTED)
    return offline.Answer(text[: -len(tokens)], tokens, logprobs, [], 0, "length")


def test_streaming_input_goes_on_rightly_from_a_turn_that_drafts_ran_past(llm):
    first, second = random_prompts([5, 2], seed=6)
    answer = llm.call(_two_turns, first, second)
    assert (answer.prompt[:5], answer.prompt[-2:]) == (first, second)
    assert_agrees(llm.model, [answer], exact=llm.device == "cpu")


def test_rolling_back_takes_no_launch_and_no_wait(llm):
    prompts = random_prompts([llm.block_size - 5] * 3, seed=4)
    llm.call(speculation.generate, prompts, 12)
    llm.call(offline.in_worker, watch, True)
    llm.call(offline.generate, prompts, 12)
    steps = llm.call(offline.in_worker, stop_watching)
    assert 3 < len(steps) < 11  # so some drafts were accepted, and some were not
    for step in steps if llm.device != "cpu" else ():  # the host has no launches
        assert not step["ran_python"]
        assert sum(step["launches"].values()) <= MAX_LAUNCHES * llm.passes
        assert step["waits"] == 1
        assert ("npu_recurrent_gated_delta_rule" in step["replayed"]) == (llm.device == "sim-a2")
