"""The bytes that a replayed step of experts or quantized layers moves, at real widths."""

import shutil
from unittest import mock

import pytest

from tests.serving.replays import MAX_LAUNCHES
from tests.serving.scenarios import case
from tests.support import harness, offline
from tests.support.exports import build_at_random
from tests.support.models import random_prompts, tiny_config
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR, end_to_end_error
from tests.support.steps import decode_steps

# One layer of Qwen3-8B, and of Qwen3-30B-A3B. A tiny vocabulary leaves no LM head to hide the
# activations behind.
HEADS = {"num_hidden_layers": 1, "num_attention_heads": 32, "head_dim": 128, "dtype": "float16"}
EXPERTS, BLOCK_SIZE = 128, 128
CONFIGS = {
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
    },
    "qwen3-moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_key_value_heads": 4,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 8,
    },
}
MODELS = [
    *(("qwen3", label) for label in ("W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC")),
    *(("qwen3-moe", label) for label in ("FLOAT", "W8A8", "W8A8_DYNAMIC", "W4A8_DYNAMIC")),
]
IN_CI = {("sim-310p", "qwen3", "W8A8"), ("sim-a2", "qwen3-moe", "W4A8_DYNAMIC")}
CASES = [(device, *model) for model in MODELS for device in ("sim-310p", "sim-a2")]
OPTIONS = {"max_model_len": 128, "max_num_seqs": 32, "max_num_batched_tokens": 128}


def _experts_of_an_eager_step(prompts):
    """How many experts these prompts' first decode step uses, with no graph and so no padding."""
    runner = offline.in_worker(lambda worker: worker.model_runner)
    layers = runner.get_model().modules()
    (method,) = {m for x in layers if hasattr(m := getattr(x, "quant_method", 0), "_apply_experts")}
    with (
        mock.patch.object(runner, "graph_runner", None),
        mock.patch.object(method, "_apply_experts", wraps=method._apply_experts) as apply,
    ):
        offline.generate(prompts, 2)
    (topk_ids,) = (
        call.args[-1] for call in apply.call_args_list if len(call.args[1]) == len(prompts)
    )
    return len(topk_ids.cpu().unique())


@pytest.mark.parametrize("model", [case(*each, full=each not in IN_CI) for each in CASES])
def test_a_step_moves_little_but_the_active_weights_and_cache(driver, tmp_path, model):
    device, name, label = model
    config = tiny_config(name, **HEADS | CONFIGS[name])
    sizes = build_at_random(tmp_path, config, label)
    if (device, label) == ("sim-310p", "W4A8_DYNAMIC"):  # which widens int4 to int8
        sizes |= {layer: 2 * n for layer, n in sizes.items() if layer.endswith("_proj.weight")}
    expert = sum(size for layer, size in sizes.items() if ".experts.0." in layer)
    others = sum(sizes.values()) - EXPERTS * expert - sizes["model.embed_tokens.weight"]
    block = BLOCK_SIZE * config.num_key_value_heads * config.head_dim * 2 * 2  # K and V
    # Batch 1 is padded to 2, and the padding must read no experts of its own.
    options = OPTIONS | {"cudagraph_capture_sizes": [2, 32], "kv_cache_memory_bytes": 2**25}
    with harness.load(driver(device), tmp_path, **options) as call:
        shutil.rmtree(tmp_path)
        for batch in 1, 32:
            step = decode_steps(call, batch, max_tokens=2)[-1]
            prompts = random_prompts([3] * batch, seed=batch)  # as in that call
            in_use = expert and call(_experts_of_an_eager_step, prompts)
            weights = others + in_use * expert
            moved = sum(step["bytes_read"].values()) + sum(step["bytes_written"].values())
            print(f"{model}, batch {batch}: {moved / (weights + batch * block):.2f}")
            assert 0.99 < moved / (weights + batch * block) <= 1.2
            assert not step["by_layer"]  # so it was replayed
            assert sum(step["launches"].values()) <= MAX_LAUNCHES


def _unpacks(call):
    call(offline.in_worker, offline.take_counters)
    call(offline.generate, [[5]], 2)
    return call(offline.in_worker, offline.take_counters)["format_conversions"] > 0


def _warnings(worker):
    return worker.warnings


@pytest.mark.parametrize("name", ["qwen3-moe", pytest.param("qwen3-mixed", marks=pytest.mark.full)])
def test_the_310p_keeps_int4_packed_where_it_has_no_room(driver, export, name):
    # The cache that is asked for leaves less than the reserve. Only a few blocks are allocated.
    options = OPTIONS | {"kv_cache_memory_bytes": int(3.7 * 2**30), "num_gpu_blocks_override": 8}
    options["worker_cls"] = "tests.support.logging_worker.LoggingWorker"
    with harness.load(driver("sim-310p"), export(name), **options) as call:
        answers = call(offline.generate, random_prompts([1, 17, 90], seed=1), 8)
        assert _unpacks(call)
        warnings = "\n".join(call(offline.in_worker, _warnings))
    assert end_to_end_error(export(name), answers, False) < MEAN_LOGPROB_ERROR
    assert "has no room to hold this model's in int8" in warnings
    assert ("plain torch serves expert_loop" in warnings) == (name == "qwen3-moe")
