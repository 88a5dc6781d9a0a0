"""DeepSeek-V4 against transformers. Its window is 128 tokens, and its indexer selects 128 more."""

import pytest
import torch

from tests.serving.replays import assert_replays_like_eager_steps
from tests.serving.scenarios import CHUNK, case, running
from tests.support import harness, offline
from tests.support.agreement import MEAN_LOGPROB_ERROR, assert_agrees
from tests.support.models import random_prompts, reference_logprobs
from tests.support.stepping import Planned, serve

NAME = "deepseek-v4"
# The smallest that each device's kernels take. A hit is a multiple of 128 times this.
BLOCK_SIZES = {"cpu": 4, "sim-a2": 16}
BLOCKS = {"cpu": 680, "sim-a2": 200}  # a few more than the longest request needs
OPERATORS = {
    "npu_rms_norm",
    "npu_rotary_mul",
    "npu_lightning_indexer",
    "npu_fused_infer_attention_score",
    "npu_transpose_batchmatmul",
    "npu_moe_init_routing_v2",
    "npu_grouped_matmul",
    "npu_clipped_swiglu",
    "npu_moe_token_unpermute",
}


@pytest.fixture(scope="module", params=[case("cpu", serving=True), case("sim-a2")])
def llm(request, driver, checkpoint):
    (device,) = request.param
    options = {
        "block_size": BLOCK_SIZES[device],
        "max_model_len": 128 * BLOCK_SIZES[device] + 200,
        "num_gpu_blocks_override": BLOCKS[device],
        "cudagraph_capture_sizes": [4],
    }
    with running(driver(device), device, NAME, checkpoint(NAME), harness.load, **options) as llm:
        llm.block_size = BLOCK_SIZES[device]
        yield llm


def test_prompts_across_both_ratios_the_window_and_chunks(llm):
    llm.check(random_prompts([1, 2, 3, 123, 128, CHUNK + 1, 2 * CHUNK + 59], seed=1), 8)


def test_every_position_of_a_chunked_prompt(llm):
    (prompt,) = random_prompts([2 * CHUNK + 70], seed=4)
    (answer,) = llm.call(offline.generate, [prompt], 1, prompt_logprobs=0)
    expected = reference_logprobs(llm.model, prompt, len(prompt) - 1)
    error = expected[range(len(expected)), prompt[1:]] - torch.tensor(answer.prompt_logprobs)
    if llm.device == "cpu":
        assert error.abs().max() < 1e-3
    assert error.abs().mean() < MEAN_LOGPROB_ERROR


def test_cold_then_warm_prefix_cache(llm):
    hit = 128 * llm.block_size
    prefix, first, second = random_prompts([hit, 9, 1], seed=2)
    answers = [llm.check([prefix + rest], 8)[0] for rest in (first, second)]
    assert [answer.cached_tokens for answer in answers] == [0, hit]


def test_forced_preemption(llm):
    before = llm.call(offline.preemptions)
    llm.check(random_prompts([260, 100, 100, 60, 60], seed=3), 32)
    assert llm.call(offline.preemptions) > before


def test_zeroing_any_one_cache_changes_the_output(llm):
    (prompt,) = random_prompts([253], seed=5)  # the third new token ends a row at both ratios
    groups = llm.call(offline.in_worker, _groups)
    assert sorted(map(len, groups)) == [1, 1, 1, 1, 1, 2, 2]
    intact = llm.call(_generate_after_zeroing, prompt, [])
    assert_agrees(llm.model, [intact], exact=llm.device == "cpu")
    assert llm.call(_generate_after_zeroing, prompt, []) == intact
    for name in (name for group in groups for name in group):
        answer = llm.call(_generate_after_zeroing, prompt, [name])
        gap = torch.tensor(answer.logprobs) - torch.tensor(intact.logprobs)
        print(name, gap.abs().max(), gap.abs().mean())
        assert gap.abs().max() > 1e-3, name


def _groups(worker):
    return [group.layer_names for group in worker.model_runner.kv_cache_config.kv_cache_groups]


def _generate_after_zeroing(prompt, names):
    """Zero the request's blocks of these caches before each decode. Groups share tensors."""
    scheduler = offline.newest().llm_engine.engine_core.engine_core.scheduler
    runner = offline.in_worker(lambda worker: worker.model_runner)
    layers = runner.compilation_config.static_forward_context

    @torch.inference_mode()
    def zero():
        for request in scheduler.running:
            if request.num_computed_tokens >= len(prompt):
                tables = scheduler.kv_cache_manager.get_block_ids(request.request_id)
                for group, ids in zip(runner.kv_cache_config.kv_cache_groups, tables, strict=True):
                    for cache in (layers[x].kv_cache for x in names if x in group.layer_names):
                        cache.block_kernel.zero(cache[0], sorted(set(ids)))

    (output,) = serve([Planned(prompt, {"max_tokens": 12, "logprobs": 0})], zero)
    return offline.answer(output)


def test_all_groups_share_two_tensors(llm):
    facts = llm.call(offline.in_worker, offline.cache_facts)
    row = (512 + 128) * (4 if llm.device == "cpu" else 2)
    expected = BLOCKS[llm.device] * llm.block_size * row
    assert (facts["allocations"], facts["planned_bytes"], facts["bytes"]) == (2, expected, expected)


def test_replayed_steps_give_the_eager_tokens_on_the_chips_operators(llm):
    if llm.device == "cpu":
        return
    # Three requests are padded, and end their first and second rows at both ratios.
    steps = assert_replays_like_eager_steps(llm, random_prompts([253, 125, 1], seed=8), 6)
    assert {name for name in steps[-1]["replayed"] if "aten::" not in name} == OPERATORS
    print(sum(steps[-1]["replayed"].values()))
