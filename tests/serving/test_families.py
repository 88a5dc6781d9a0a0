"""Text decoders beyond the dense ones: windows, experts, recurrent layers and MLA."""

import pytest
import torch

from tests.serving.scenarios import CHUNK, DEVICES, Scenarios, case, running
from tests.support import harness, offline
from tests.support.agreement import assert_agrees
from tests.support.families import FAMILIES
from tests.support.models import random_prompts

REFUSED = {("sim-310p", "gemma3"), ("sim-310p", "deepseek-v3.2")}
SERVED = [(d, name) for name in FAMILIES for d in DEVICES if (d, name) not in REFUSED]
CASES = [case(*pair) for pair in SERVED]

WINDOWED = {"gemma3", "ministral", "mistral"}
RECURRENT = {"qwen3-next", "qwen3.5", "qwen3.5-moe", "granite"}
WITH_GEMMA_NORM = RECURRENT - {"granite"} | {"gemma3"}
WITH_EXPERTS = set(FAMILIES) - WINDOWED - {"qwen3.5"}
EXPERT_OPERATORS = {"npu_moe_init_routing_v2", "npu_grouped_matmul", "npu_moe_token_unpermute"}
FUSED = "npu_fused_infer_attention_score"
MLA = {"npu_kv_rmsnorm_rope_cache", "npu_interleave_rope", "npu_transpose_batchmatmul"}
GEMMA_NORM = "npu_gemma_rms_norm"
PAGED = {"_npu_reshape_and_cache", "_npu_paged_attention"}
DELTA = PAGED | {"npu_recurrent_gated_delta_rule", GEMMA_NORM, "npu_mrope", FUSED}


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, checkpoint):
    device, name = request.param
    wide_heads = name in RECURRENT - {"granite"} or name.startswith("deepseek")
    block_size = 64 if device == "sim-310p" and wide_heads else 128
    if device == "cpu" and name not in RECURRENT:
        block_size = 16
    # A request takes blocks in each group, and a recurrent group keeps a checkpoint too.
    blocks = 1152 // block_size + 1 + 5 * (name in RECURRENT) + 4 * (name in WINDOWED - {"mistral"})
    if name == "mistral":  # only its window is kept
        blocks = {16: 20, 128: 8}[block_size]
    options = {"num_gpu_blocks_override": blocks}
    with running(driver(device), device, name, checkpoint(name), harness.load, **options) as llm:
        llm.blocks, llm.block_size = blocks, block_size
        yield llm


class TestFamily(Scenarios):
    def test_memory_planned_and_taken_is_what_the_models_sizes_need(self, llm):
        facts = llm.call(offline.in_worker, offline.cache_facts)
        expected = llm.blocks * _block_bytes(llm.device, llm.name, llm.block_size)
        assert (facts["planned_bytes"], facts["bytes"]) == (expected, expected)

    def test_a_wrong_cache_of_any_kind_would_show(self, llm):
        for seed, kind in enumerate(llm.call(offline.in_worker, _cache_kinds)):
            (prompt,) = random_prompts([257], seed=10 + seed)
            llm.check([prompt], 8)
            llm.call(offline.in_worker, _wipe, kind)
            (answer,) = llm.call(offline.generate, [prompt], 8)
            assert answer.cached_tokens == 256
            with pytest.raises(AssertionError):
                assert_agrees(llm.model, [answer], exact=llm.device == "cpu")

    def test_the_chips_operators_run(self, llm):
        if llm.device == "cpu":
            assert llm.call(offline.in_worker, _is_compressed) == llm.name.startswith("deepseek")
            return
        llm.call(offline.in_worker, offline.take_counters)
        llm.check(random_prompts([CHUNK + 20], seed=5), 8)
        counts = llm.call(offline.in_worker, offline.take_counters)
        around = {"npu_rms_norm", "npu_add_rms_norm", "npu_swiglu", "npu_apply_rotary_pos_emb"}
        ran = {name for name in counts["kernels"] if "aten::" not in name}
        if llm.name in WITH_GEMMA_NORM and llm.device == "sim-310p":
            assert ran >= around - {"npu_swiglu"}
        ran -= around
        expected = _on_310p(llm.name) if llm.device == "sim-310p" else _on_a2(llm.name)
        assert ran == expected | _for_experts(llm.device, llm.name)
        assert counts["format_conversions"] == 0


def _for_experts(device, name):
    if name not in WITH_EXPERTS:
        return set()
    if name not in ("deepseek-v3", "deepseek-v3.2"):
        return EXPERT_OPERATORS | {"npu_moe_gating_top_k_softmax"}
    return EXPERT_OPERATORS | ({"npu_moe_gating_top_k"} if device == "sim-a2" else set())


def _block_bytes(device, name, block_size):
    """What one block id costs, worked out by hand from the sizes in `FAMILIES`."""
    itemsize = 4 if device == "cpu" else 2
    # Layers x (K and V) x KV heads x head size. Full and windowed layers share one layer's tensors.
    token = {
        "gemma3": 1 * 2 * 2 * 256,
        "ministral": 1 * 2 * 2 * 128,
        "mistral": 2 * 2 * 2 * 128,
        "qwen2-moe": 2 * 2 * 2 * 64,
        "qwen3-moe": 2 * 2 * 2 * 128,
        "granite": 1 * 2 * 2 * 64,
        **dict.fromkeys(RECURRENT - {"granite"}, 1 * 2 * 2 * 256),
        # Layers x (latent + rotated key + the indexer's key). The 310P keeps full K and V.
        "deepseek-v3.2": 2 * (512 + 64 + 128),
        **dict.fromkeys(
            ["deepseek-v2", "deepseek-v3"],
            2 * 2 * 4 * 192 if device == "sim-310p" else 2 * (512 + 64),
        ),
    }[name]
    # The two recurrent layers share one state, and the convolution's last three inputs.
    state = 0
    if name == "granite":
        state = (8 * 64 * 128 + 3 * (8 * 64 + 2 * 128)) * itemsize
    elif name in RECURRENT:
        state_itemsize = itemsize if name == "qwen3-next" else 4
        state = 4 * 128 * 128 * state_itemsize + 3 * (2 + 2 + 4) * 128 * itemsize
    return block_size * token * itemsize + state


def _on_310p(name):
    windowed = {"_npu_paged_attention_splitfuse", "npu_format_cast"}  # the cast is the mask's
    if name == "mistral":
        return windowed | {"_npu_reshape_and_cache"}
    full = PAGED | {"_npu_flash_attention_v3", "_npu_paged_attention_splitfuse_v2"}
    if name.startswith("deepseek"):  # at heads of 192, the newer operator's tiles are not a block
        return PAGED | windowed | {"_npu_flash_attention_v3"}
    return full | (windowed if name in WINDOWED else set())


def _on_a2(name):
    return {
        "gemma3": PAGED | {GEMMA_NORM, "npu_rotary_mul", FUSED},  # in decodes with a window
        "mistral": {"_npu_reshape_and_cache", FUSED},
        "qwen3-next": DELTA | {"npu_chunk_gated_delta_rule"},
        "qwen3.5": DELTA,  # the prefill operator takes no float32 states
        "qwen3.5-moe": DELTA,
        "granite": PAGED | {FUSED, "npu_recurrent_gated_delta_rule"},
        "deepseek-v2": MLA | {FUSED, "npu_gather_pa_kv_cache"},
        "deepseek-v3": MLA | {FUSED, "npu_gather_pa_kv_cache"},
        "deepseek-v3.2": MLA | {"npu_lightning_indexer", "npu_sparse_flash_attention"},
    }.get(name, PAGED | {FUSED})


def _cached_layers(worker):
    layers = worker.compilation_config.static_forward_context.values()
    return [layer for layer in layers if hasattr(layer, "kv_cache")]


def _cache_kinds(worker):
    return sorted({type(layer).__name__ for layer in _cached_layers(worker)})


@torch.inference_mode()
def _wipe(worker, kind):
    for layer in _cached_layers(worker):
        for tensor in layer.kv_cache * (type(layer).__name__ == kind):
            tensor.zero_()


def _is_compressed(worker):
    widths = ([x.shape[-1] for x in layer.kv_cache] for layer in _cached_layers(worker))
    return [512, 64] in widths


def _split(device, name, *, full=True, **options):
    label = "-".join([device, name, *options])
    return pytest.param(device, name, options, id=label, marks=[pytest.mark.full] * full)


TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
EP = TP | {"enable_expert_parallel": True}


@pytest.mark.parametrize(
    ("device", "name", "options"),
    [
        _split("sim-a2", "qwen3-moe", full=False, **EP),
        _split("cpu", "qwen3-next", **EP),
        _split("cpu", "deepseek-v3.2", **EP),
        _split("cpu", "qwen2-moe", **EP),
        _split("sim-a2", "deepseek-v3", **TP),
        _split("sim-310p", "granite", **TP),
        _split("sim-310p", "qwen3.5-moe", **TP),
        _split("cpu", "qwen3.5", **PP),
        _split("cpu", "gemma3", **PP),
        _split("cpu", "gemma3", disable_hybrid_kv_cache_manager=True),
        _split("cpu", "qwen3-next", enable_prefix_caching=False),
        _split("cpu", "qwen3-moe", model_impl="transformers"),
    ],
)
def test_other_ways_to_run(driver, checkpoint, device, name, options):
    options = options | {"kv_cache_memory_bytes": 2**26}
    with running(driver(device), device, name, checkpoint(name), **options) as llm:
        prompts = random_prompts([1, 17, 129, 300], seed=6)
        llm.check(prompts, 8)
        (warm,) = llm.check(prompts[-1:], 8)
    assert (warm.cached_tokens >= 256) == options.get("enable_prefix_caching", True)


@pytest.mark.parametrize("device", ["sim-310p", pytest.param("cpu", marks=pytest.mark.full)])
@pytest.mark.serving  # the releases differ in where they expect recurrent states to be kept
def test_a_hit_within_a_block_copies_its_pages_and_states(driver, checkpoint, device):
    options = {"prefix_match_unit": 16, "kv_cache_memory_bytes": 2**26}
    with running(
        driver(device), device, "granite", checkpoint("granite"), harness.load, **options
    ) as llm:
        shared, first, second = random_prompts([176, 5, 9], seed=7)
        llm.check([shared + first], 8)
        warm = llm.check([shared + second, shared + first], 8)
        if device != "cpu":
            llm.call(offline.in_worker, offline.take_counters)
            llm.check([shared + second[::-1]], 8)
            assert llm.call(offline.in_worker, offline.take_counters)["format_conversions"] == 0
    assert [answer.cached_tokens for answer in warm] == [176, 176]
