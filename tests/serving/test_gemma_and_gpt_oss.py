"""Sinks, soft caps, two head sizes, shared KV, and experts with biases or other activations."""

import pytest

from tests.serving.scenarios import DEVICES, ONE_PASS, Scenarios, case, check_in_one_pass, running
from tests.support import harness, offline
from tests.support.gemma import TEXT
from tests.support.models import random_prompts

# vLLM bars Gemma 2 from float16, and Gemma 4's heads are too wide.
REFUSED = {("sim-310p", name) for name in TEXT if name != "gpt-oss"}
SERVED = [(device, name) for name in TEXT for device in DEVICES if (device, name) not in REFUSED]
CASES = [case(*pair, serving=pair == ("cpu", "gemma4")) for pair in SERVED]

FUSED, PAGED, GATHERED = (
    "npu_fused_infer_attention_score",
    "_npu_paged_attention",
    "gathered blocks",
)
WIDE_HEADS = {
    "decode": PAGED,
    "windowed_decode": FUSED,
    "chunked_prefill": f"{FUSED} (by request)",
}
CHOSEN = {
    ("sim-310p", "gpt-oss"): {"sink_decode": GATHERED, "biased_experts": "npu_grouped_matmul"},
    ("sim-a2", "gpt-oss"): dict.fromkeys(["sink_attention", "sink_decode"], f"{FUSED}_v2")
    | {"biased_experts": "npu_grouped_matmul"},
    ("sim-a2", "gemma2"): {"capped_decode": GATHERED},
    ("sim-a2", "gemma4"): WIDE_HEADS,
    ("sim-a2", "gemma4-moe"): WIDE_HEADS | {"experts": "npu_grouped_matmul"},
}
LAUNCHED = {
    ("sim-310p", "gpt-oss"): {"npu_grouped_matmul"},
    ("sim-a2", "gpt-oss"): {f"{FUSED}_v2", "npu_clipped_swiglu", "npu_grouped_matmul"},
    ("sim-a2", "gemma2"): {"_npu_reshape_and_cache"},
    ("sim-a2", "gemma4"): {FUSED, PAGED},
    ("sim-a2", "gemma4-moe"): {FUSED, PAGED, "npu_geglu"},
}
# The values that a block id holds for each token of --block-size: K and V of the largest layer.
# The other layer that has a cache shares those tensors, and the rest read these two.
TOKEN_SIZE = {
    "gpt-oss": 2 * 2 * 64,
    "gemma2": 2 * 2 * 256,
    "gemma4": 2 * 1 * 512,
    "gemma4-moe": 2 * 4 * 256,
}


@pytest.mark.parametrize("way", CASES)
def test_chunks_prefix_cache_preemption_and_graphs(driver, checkpoint, way):
    device, name = way
    options = ONE_PASS | {"num_gpu_blocks_override": 8}
    with running(driver(device), device, name, checkpoint(name), harness.load, **options) as llm:
        _assert_layers_share_their_memory(llm, blocks=8, block_size=128)
        counters = check_in_one_pass(llm)
        chosen = llm.call(offline.in_worker, _chosen)
    if device != "cpu":
        assert chosen.items() >= CHOSEN[way].items(), chosen
        assert set(counters["kernels"]) >= LAUNCHED[way]
        assert counters["format_conversions"] == 0


def _assert_layers_share_their_memory(llm, blocks, block_size):
    facts = llm.call(offline.in_worker, offline.cache_facts)
    itemsize = 4 if llm.device == "cpu" else 2
    expected = blocks * block_size * TOKEN_SIZE[llm.name] * itemsize
    assert (facts["planned_bytes"], facts["bytes"]) == (expected, expected)
    confirmed = llm.call(offline.in_worker, _confirmed_block_sizes)
    longer = {"gemma4": [2, 1, 2, 1], "gemma4-moe": [1, 2]}.get(llm.name, [1, 1])
    assert confirmed == [block_size * factor for factor in longer]


@pytest.fixture(scope="module", params=[case(*pair, full=True) for pair in SERVED])
def llm(request, driver, checkpoint):
    device, name = request.param
    block_size, blocks = (16, 64) if device == "cpu" else (128, 12)
    options = {"num_gpu_blocks_override": blocks}
    with running(driver(device), device, name, checkpoint(name), harness.load, **options) as llm:
        _assert_layers_share_their_memory(llm, blocks, block_size)
        llm.block_size = block_size
        yield llm


class TestModel(Scenarios):
    """Runs the longer scenarios, at each device's default block size."""


def _chosen(worker):
    return worker.model_runner.resolver.names()


def _confirmed_block_sizes(worker):
    layers = worker.compilation_config.static_forward_context.values()
    return [layer.impl.kernels.shape.block_size for layer in layers if hasattr(layer, "kv_cache")]


def test_graphs_of_plain_torch_take_few_requests_and_short_contexts(driver, checkpoint):
    """The cache has its default size, which must leave room to alias its tensors."""
    options = {
        "max_model_len": 2100,
        "max_num_batched_tokens": 1024,
        "cudagraph_capture_sizes": [16],
    }
    model = checkpoint("gpt-oss")
    with running(driver("sim-310p"), "sim-310p", "gpt-oss", model, harness.load, **options) as llm:
        assert llm.call(offline.in_worker, _graph_sizes) == [8]
        llm.check(random_prompts([3] * 9, seed=1), 3)
        llm.check(random_prompts([2046], seed=2), 8)  # which outgrows the graphs' 2,048


def _graph_sizes(worker):
    return worker.model_runner.graph_runner.sizes


@pytest.mark.parametrize(
    ("name", "block_size"),
    [
        ("ministral", 32),
        pytest.param("qwen3", 512, marks=pytest.mark.full),
        pytest.param("deepseek-v3", 48, marks=pytest.mark.full),
        pytest.param("deepseek-v3.2", 32, marks=pytest.mark.full),
        pytest.param("qwen3-next", 64, marks=pytest.mark.full),
    ],
)
def test_the_a2_takes_other_block_sizes(driver, checkpoint, name, block_size):
    options = {"block_size": block_size, "max_model_len": 600, "kv_cache_memory_bytes": 2**25}
    with running(
        driver("sim-a2"), "sim-a2", name, checkpoint(name), harness.load, **options
    ) as llm:
        prompts = random_prompts([1, block_size, 530], seed=6)
        llm.check(prompts, 6)
        (warm,) = llm.check(prompts[-1:], 2)
        chosen = llm.call(offline.in_worker, _chosen)
        assert llm.call(offline.in_worker, _graph_sizes) == offline.CAPTURE_SIZES
    assert warm.cached_tokens == 529 // block_size * block_size
    # Heads of 256 go request by request, which needs blocks of 128.
    assert name == "qwen3-next" or chosen.get("chunked_prefill", FUSED) == FUSED


TP = {"tensor_parallel_size": 2}
NGRAM = {
    "speculative_config": {
        "method": "ngram",
        "num_speculative_tokens": 2,
        "prompt_lookup_min": 1,
        "prompt_lookup_max": 2,
    }
}


@pytest.mark.full
@pytest.mark.parametrize(
    ("device", "name", "options"),
    [
        ("cpu", "gpt-oss", TP),
        ("sim-a2", "gpt-oss", TP | {"enable_expert_parallel": True}),
        ("sim-a2", "gpt-oss", {"dtype": "float16"}),
        ("sim-a2", "gemma4-moe", TP),
        ("sim-a2", "gpt-oss", NGRAM),
        ("sim-a2", "gemma4", NGRAM),
        ("cpu", "gemma4", {"disable_hybrid_kv_cache_manager": True}),
        ("sim-a2", "gemma4", {"disable_hybrid_kv_cache_manager": True}),
    ],
)
def test_other_ways_to_run(driver, checkpoint, device, name, options):
    options = options | {"kv_cache_memory_bytes": 2**25}
    with running(driver(device), device, name, checkpoint(name), **options) as llm:
        llm.check(random_prompts([1, 17, 129, 300], seed=6), 8)


@pytest.mark.parametrize(
    ("device", "name", "options", "expected"),
    [
        ("sim-310p", "gemma2", {}, "vLLM bars from float16"),
        ("sim-310p", "gemma4", {}, "head size is 512, and the Ascend 310P takes .* up to 256"),
        ("sim-a2", "gemma4", {"kv_sharing_fast_prefill": True}, "--kv-sharing-fast-prefill"),
        pytest.param(
            "sim-a2", "gemma4", {"block_size": 512}, "blocks of 1024 tokens", marks=pytest.mark.full
        ),
        ("sim-a2", "gpt-oss", {"block_size": 4096}, "takes multiples of 16 up to 512"),
    ],
)
def test_what_is_refused(driver, checkpoint, device, name, options, expected):
    options = {"max_model_len": 64, "kv_cache_memory_bytes": 2**24} | options
    with (
        pytest.raises(Exception, match=expected),
        harness.load(driver(device), checkpoint(name), **options),
    ):
        pass
