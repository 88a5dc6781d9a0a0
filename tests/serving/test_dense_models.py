"""Dense decoders against transformers. The real one is served by an engine."""

import pytest
from transformers import AutoConfig

from tests.serving.scenarios import CHUNK, DEVICES, Scenarios, case, running
from tests.support import harness, offline
from tests.support.agreement import assert_agrees
from tests.support.models import random_prompts

CACHE_TOKENS = 1152
CASES = [
    each
    for device in DEVICES
    for each in (
        case(device, "llama", "auto", serving=device == "cpu"),
        case(device, "qwen2", "auto"),
        case(device, "qwen3", "auto", serving=device == "sim-a2"),
        case(device, "smollm2", "auto", full=device != "cpu"),
        *(case(device, name, "transformers", full=True) for name in ("llama", "qwen2", "qwen3")),
        *(case(device, name, "auto", full=True) for name in ("qwen3-yarn", "head-256", "head-80")),
    )
]


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, checkpoint):
    device, name, implementation = request.param
    size = 16 if device == "cpu" else 64 if (device, name) == ("sim-310p", "head-256") else 128
    options = {"model_impl": implementation, "num_gpu_blocks_override": CACHE_TOKENS // size + 1}
    if (device, name) == ("sim-a2", "smollm2"):
        options["dtype"] = "float16"  # in bfloat16, transformers itself is up to 0.08 off
    start = offline.engine if name == "smollm2" else harness.load
    with running(driver(device), device, name, checkpoint(name), start, **options) as llm:
        llm.block_size = size
        yield llm


class TestDense(Scenarios):
    pass


def test_cache_is_separate_k_and_v_of_the_planned_size(llm):
    facts = llm.call(offline.in_worker, offline.cache_facts)
    assert facts["block_size"] == llm.block_size
    config = AutoConfig.from_pretrained(llm.model)
    assert facts["allocations"] == 2 * config.num_hidden_layers
    token = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    expected = (CACHE_TOKENS + llm.block_size) * token * (4 if llm.device == "cpu" else 2)
    assert (facts["planned_bytes"], facts["bytes"]) == (expected, expected)


def test_vllm_dispatches_to_the_devices_kernels(llm):
    if llm.device == "cpu":
        assert llm.call(offline.in_worker, _linear_layouts) == ["torch._mkldnn"]
        return
    llm.call(offline.in_worker, offline.take_counters)
    llm.check(random_prompts([CHUNK + 20], seed=5), 16)
    counts = llm.call(offline.in_worker, offline.take_counters)
    native = llm.call(offline.in_worker, offline.model_class) != "TransformersForCausalLM"

    steps, layers = 17, 30 if llm.name == "smollm2" else 2
    head_norms = 0 if llm.name in ("llama", "qwen2", "smollm2") else 2 * layers
    fused_norms = 2 * layers - (not native)  # transformers adds the last residual itself
    fits_kernels = llm.name != "head-80"
    expected = {
        "_npu_reshape_and_cache": steps * layers,
        "_npu_paged_attention": (steps - 2) * layers,
        "npu_rms_norm": steps * (2 * layers + 1 + head_norms - fused_norms),
        "npu_add_rms_norm": steps * fused_norms,
        "npu_swiglu": steps * layers * fits_kernels,
        "npu_apply_rotary_pos_emb": steps * layers * (fits_kernels and llm.name != "head-256"),
    }
    if llm.device == "sim-310p":
        expected |= {"_npu_flash_attention_v3": layers, "_npu_paged_attention_splitfuse_v2": layers}
    else:
        # Head sizes 128 and 256 have it for both chunks; a smaller one, padded, for the first.
        chunks = {"qwen3": 2, "head-256": 2}.get(llm.name, 1)
        expected["npu_fused_infer_attention_score"] = chunks * layers
        expected["npu_rotary_mul"] = 2 * steps * layers * (llm.name in ("head-80", "head-256"))
    ran = {name: count for name, count in counts["kernels"].items() if "aten::" not in name}
    assert ran == {name: count for name, count in expected.items() if count}
    assert counts["nz_matmuls"] == steps * (4 * layers + 1) * (llm.device == "sim-310p")
    assert counts["format_conversions"] == 0


def test_a_decode_step_is_replayed_without_the_layers_python(llm):
    """From the host's trace, or from a card's graph."""
    calls = llm.call(_calls_of_a_layer, random_prompts([20], seed=6), 8)
    assert calls == 1  # the prefill is never replayed


def _calls_of_a_layer(prompts, max_tokens):
    offline.in_worker(_count_calls)
    offline.generate(prompts, max_tokens)
    return offline.in_worker(_take_count)


def _count_calls(worker):
    layers = worker.get_model().modules()
    layer, calls = next(x for x in layers if type(x).__name__.endswith("DecoderLayer")), []
    worker.counting = calls, layer.register_forward_pre_hook(lambda *_: calls.append(None))


def _take_count(worker):
    calls, hook = vars(worker).pop("counting")
    hook.remove()
    return len(calls)


def _linear_layouts(worker):
    weights = worker.get_model().named_parameters()
    return sorted({str(w.layout) for name, w in weights if w.dim() == 2 and "embed" not in name})


def _alternate_with_a_second_model(model, options, prompts):
    """Return the answers of the second model, of the first, and of the second again."""
    offline.start(model, **options)
    second = offline.generate(prompts[:1], 4)
    held = offline.take_newest()
    first = offline.generate(prompts[:1], 4)
    offline.restore(held)
    second += offline.generate(prompts[1:], 4)
    offline.take_newest()
    return first, second


@pytest.mark.parametrize("device", ["cpu", "sim-310p"])
def test_two_models_of_other_sizes_take_turns_in_one_process(driver, checkpoint, device):
    options = {"max_model_len": 256, "kv_cache_memory_bytes": 2**23, "cudagraph_capture_sizes": [1]}
    models, prompts = [checkpoint("qwen3"), checkpoint("qwen2")], random_prompts([140, 9], seed=0)
    with harness.load(driver(device), models[0], **options) as call:
        answers = call(_alternate_with_a_second_model, str(models[1]), options, prompts)
    for model, own in zip(models, answers, strict=True):
        assert_agrees(model, own, exact=device == "cpu")
