"""DeepSeek-V4 against transformers. Its window is 128 tokens, and its indexer selects 128 more."""

from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_overlay.errors import OverlayError
from ascend_overlay.simulator import counters
from ascend_overlay.weights.deepseek_v4_names import module_name
from tests.serving import replays
from tests.serving.scenarios import CHUNK, case, running
from tests.support import deepseek_v4, harness, offline, speculation
from tests.support.agreement import MEAN_LOGPROB_ERROR, assert_agrees
from tests.support.models import random_prompts, reference_logprobs, tiny_config, tiny_model
from tests.support.stepping import Planned, counts_by_step, serve

NAME = "deepseek-v4"
CASES = [case("cpu", NAME), case("sim-a2", NAME)]
IN_CI_ON_CPU = [CASES[0], case("sim-a2", NAME, full=True)]
REFUSED = {("sim-310p", NAME)}
# The smallest that each device's kernels take. A hit is a multiple of 128 times this.
BLOCK_SIZES = {"cpu": 4, "sim-a2": 16}
BLOCKS = {"cpu": 680, "sim-a2": 270}  # a few more than the longest request needs
SMALL = {"max_model_len": 512, "max_num_batched_tokens": CHUNK, "kv_cache_memory_bytes": 2**25}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INDEXER, FUSED = "npu_lightning_indexer", "npu_fused_infer_attention_score"
OPERATORS = {
    "npu_rms_norm",
    "npu_rotary_mul",
    INDEXER,
    FUSED,
    "npu_transpose_batchmatmul",
    "npu_moe_init_routing_v2",
    "npu_grouped_matmul",
    "npu_clipped_swiglu",
    "npu_moe_token_unpermute",
}


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, checkpoint):
    device, _ = request.param
    options = {
        "block_size": BLOCK_SIZES[device],
        "max_model_len": 128 * BLOCK_SIZES[device] + 200,
        "num_gpu_blocks_override": BLOCKS[device],
        "cudagraph_capture_sizes": [4],
    }
    with running(driver(device), device, NAME, checkpoint(NAME), harness.load, **options) as llm:
        llm.block_size = BLOCK_SIZES[device]
        yield llm


def _fill_with_nan(worker):
    with torch.inference_mode():
        for (blocks,) in worker.model_runner.kv_caches:
            blocks.fill_(torch.nan)


def test_prompts_across_both_ratios_the_window_and_chunks(llm):
    if llm.device == "cpu":  # whose new blocks may hold anything
        llm.call(offline.in_worker, _fill_with_nan)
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
    answers = [llm.check([prefix + rest], 4)[0] for rest in (first, second)]
    assert [answer.cached_tokens for answer in answers] == [0, hit]


@pytest.mark.parametrize("llm", IN_CI_ON_CPU, indirect=True)
def test_forced_preemption(llm):
    before = llm.call(offline.preemptions)
    llm.check(random_prompts([260, 100, 100, *[50] * 5], seed=3), 32)
    assert llm.call(offline.preemptions) > before


@pytest.mark.parametrize("llm", IN_CI_ON_CPU, indirect=True)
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
        assert gap.abs().max() > 0.01, name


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


def _rows_if_built_again():
    from ascend_overlay.runner.models.deepseek_v4.config import rows_per_block

    return offline.in_worker(lambda worker: rows_per_block(worker.vllm_config))


def test_the_block_size_outlives_vllms_change_to_it(llm):
    assert llm.call(offline.in_worker, offline.cache_facts)["block_size"] == llm.block_size // 4
    assert llm.call(_rows_if_built_again) == llm.block_size


def test_all_groups_share_two_tensors(llm):
    facts = llm.call(offline.in_worker, offline.cache_facts)
    row = (512 + 128) * (4 if llm.device == "cpu" else 2)
    expected = BLOCKS[llm.device] * llm.block_size * row
    assert (facts["allocations"], facts["planned_bytes"], facts["bytes"]) == (2, expected, expected)


@pytest.mark.parametrize("llm", CASES[1:], indirect=True)
def test_replayed_steps_give_the_eager_tokens_on_the_chips_operators(llm):
    # Three requests are padded, and end their first and second rows at both ratios.
    steps = replays.assert_replays_like_eager_steps(llm, random_prompts([253, 125, 1], seed=8), 6)
    assert {name for name in steps[-1]["replayed"] if "aten::" not in name} == OPERATORS


@pytest.mark.parametrize("device", ["sim-a2", pytest.param("cpu", marks=pytest.mark.full)])
def test_rejected_drafts_leave_nothing_in_the_compressors(driver, checkpoint, device):
    model, prompts = checkpoint(NAME), random_prompts([121, 250, 2], seed=9)
    options = {"speculative_config": speculation.NGRAM, "cudagraph_capture_sizes": [12]}
    with running(driver(device), device, NAME, model, harness.load, **SMALL | options) as llm:
        llm.call(offline.in_worker, replays.watch, True)
        answers = llm.call(speculation.generate, prompts, 14, accuracy=0.5)
        drafted, accepted = llm.call(speculation.acceptance)
        steps = llm.call(offline.in_worker, replays.stop_watching)
    assert_agrees(model, answers, exact=device == "cpu")
    assert 0 < accepted < drafted / 2
    assert {step["ran_python"] for step in steps} == {device == "cpu"}


def _way(device, *, full=True, **options):
    label = "-".join([device, *(f"{name}={value}" for name, value in options.items())])
    return pytest.param(
        device, options, id=label, marks=pytest.mark.full if full else pytest.mark.serving
    )


@pytest.mark.parametrize(
    ("device", "options"),
    [
        _way("cpu", tensor_parallel_size=2, full=False),
        _way("sim-a2", tensor_parallel_size=2, enable_expert_parallel=True),
        _way("sim-a2", block_size=128, enable_prefix_caching=False),
        _way("sim-a2", block_size=4),  # for which the chip has no operators, and so no graphs
        _way("sim-a2", dtype="float16"),
        _way("sim-a2", enforce_eager=True),
    ],
)
def test_deepseeks_own_checkpoint_in_other_ways(driver, checkpoint, tmp_path, device, options):
    model = deepseek_v4.publish(checkpoint(NAME), tmp_path)
    start = offline.engine if "tensor_parallel_size" in options else harness.load
    with start(driver(device), model, **SMALL | options) as call:
        answers = call(offline.generate, random_prompts([2, 253], seed=6), 8)
    assert_agrees(checkpoint(NAME), answers, exact=device == "cpu")


def _sleep_and_wake():
    offline.newest().sleep(level=1)
    offline.newest().wake_up()


@pytest.mark.full
def test_answers_are_the_same_after_sleep(driver, checkpoint):
    options, prompts = SMALL | {"enable_sleep_mode": True}, random_prompts([253], seed=6)
    with harness.load(driver("sim-a2"), checkpoint(NAME), **options) as call:
        before = call(offline.generate, prompts, 8)
        call(_sleep_and_wake)
        assert call(offline.generate, prompts, 8) == before


def test_each_spelling_of_a_tensor_has_one_name(checkpoint, tmp_path):
    folders = checkpoint(NAME), deepseek_v4.publish(checkpoint(NAME), tmp_path)
    spellings = [
        tiny_model(NAME).state_dict(),
        *(load_file(x / "model.safetensors") for x in folders),
    ]
    held, saved, published = (
        {module_name(name): x.bfloat16() for name, x in tensors.items() if ".experts." not in name}
        for tensors in spellings
    )
    del published["mtp.0.enorm.weight"]
    torch.testing.assert_close(held, saved, rtol=0, atol=0)
    torch.testing.assert_close(published, saved, rtol=0, atol=0)
    assert all(module_name(name) == name for name in saved)


@pytest.mark.parametrize(
    ("device", "changes", "options", "expected"),
    [
        ("sim-310p", {}, {}, r"DeepSeek-V4 \(DeepseekV4ForCausalLM\), which the .*310P cannot"),
        ("sim-a2", {"quantization_config": FP8}, {}, "in fp8.*as ModelSlim has exported it"),
        (
            "sim-a2",
            {"scoring_func": "sigmoid", "hc_eps": 0.01},
            {},
            "has scoring_func=sigmoid, hc_eps=0.01, which is not supported",
        ),
        (
            "cpu",
            {},
            {"tensor_parallel_size": 4, "block_size": 6, "disable_hybrid_kv_cache_manager": True},
            "divisor of its 2 groups.*multiple of 4.*without --disable-hybrid-kv-cache-manager",
        ),
    ],
    ids=["310p", "fp8", "config", "flags"],
)
def test_refusals(driver, tmp_path, device, changes, options, expected):
    config = tiny_config(NAME, architectures=["DeepseekV4ForCausalLM"], **changes)
    config.save_pretrained(tmp_path)
    with pytest.raises(OverlayError, match=expected):
        driver(device)(offline.start, str(tmp_path), **options)


def test_a_hash_table_that_names_no_expert_is_refused(driver, checkpoint, tmp_path):
    file = deepseek_v4.publish(checkpoint(NAME), tmp_path) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["layers.0.ffn.gate.tid2eid"][7, 1] = 8
    save_file(tensors, file)
    refused = pytest.raises(OverlayError, match="experts from 0 to 8, and the model has 8")
    with refused, harness.load(driver("cpu"), tmp_path, **SMALL):
        pass


def _costs(lengths):
    """Return, for each prompt, its prefill's memory and the counts of its first decode step."""
    costs = []
    for prompt in random_prompts(lengths, seed=7):
        held = counters.snapshot()["memory_allocated"]
        prefill, decode = counts_by_step([Planned(prompt, {"max_tokens": 2})], _with_peak)[0]
        assert (prefill["tokens"], decode["tokens"]) == ([len(prompt)], [1])
        moved = Counter(decode["bytes_read"]) + Counter(decode["bytes_written"])
        costs.append((max(prefill["peaks"]) - held, moved, Counter(decode["flops"])))
    return costs


def _with_peak():
    """Keep the model's peak apart, to which `counts_by_step` would add the sampler's."""
    counts = counters.snapshot()
    return counts | {"peaks": [counts["peak_memory"]]}


def _measure(driver, checkpoint, lengths, max_model_len):
    options = {"max_model_len": max_model_len, "max_num_batched_tokens": max(lengths) + 1}
    options |= {
        "block_size": 16,
        "max_num_seqs": 1,
        "cudagraph_capture_sizes": [1],
        "kv_cache_memory_bytes": 2**26,
    }
    with harness.load(driver("sim-a2"), checkpoint(NAME), **options) as call:
        return call(_costs, lengths)


def test_costs_at_ten_times_the_length(driver, checkpoint):
    short, long = _measure(driver, checkpoint, [260, 2600], max_model_len=2688)
    grown, more_flops = long[1] - short[1], long[2] - short[2]
    new_keys, new_rows = 2600 // 4 - 260 // 4, 2600 // 128 - 260 // 128
    # In bfloat16. The second operator reads whole blocks, as keys and as values: here one more.
    assert grown.pop(INDEXER) == new_keys * 128 * 2
    assert grown.pop(FUSED) == 16 * 2 * 512 * 2
    assert more_flops == {INDEXER: new_keys * 16 * 128 * 2, FUSED: new_rows * 4 * 2 * 512 * 2}
    assert grown.total() < 1000  # the block ids
    assert long[0] <= 10.1 * short[0]


@pytest.mark.full
def test_a_longer_max_model_len_adds_only_its_block_ids_to_a_step(driver, checkpoint):
    ((_, short, flops),), ((_, long, long_flops),) = (
        _measure(driver, checkpoint, [130], length) for length in (2048, 20480)
    )
    # Two tables have an id for every 64 tokens, and one for every 2,048. Each is copied, and read.
    assert long.total() - short.total() <= 3 * 4 * (2 * 288 + 9)
    assert long_flops == flops
