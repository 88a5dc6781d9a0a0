"""Norms that round their result to int8, with ModelSlim's biases and the float16 overflow check."""

from types import SimpleNamespace

import pytest
import torch

from tests.serving.scenarios import case
from tests.support import harness, offline
from tests.support.exports import build_at_random, edited, put
from tests.support.models import random_prompts, tiny_config
from tests.support.quantized_agreement import layer_errors

OPERATORS = {"W8A8": "npu_add_rms_norm_quant", "W8A8_DYNAMIC": "npu_add_rms_norm_dynamic_quant"}
OPTIONS = {"max_model_len": 128, "kv_cache_memory_bytes": 2**23, "cudagraph_capture_sizes": [2]}
OVERFLOWING, CHANNEL = 3, 5
# From vLLM 0.35, Qwen2 runs on the Transformers backend.
CASES = [
    case("sim-310p", "qwen3", "W8A8"),
    case("sim-a2", "qwen2", "W8A8_DYNAMIC"),
    case("sim-310p", "qwen2", "W8A8", full=True),
    case("sim-a2", "qwen3", "W8A8", full=True),
]


def _export(folder, name, label):
    architecture = f"{name.capitalize()}ForCausalLM"
    config = tiny_config(name, dtype="float16", architectures=[architecture])
    build_at_random(folder / "plain", config, label)
    return edited(folder / "plain", folder / "export")


def _add_to_output(found, layer, amount):
    if (steps := found.tensors.get(f"{layer}.deq_scale")) is not None:
        found.tensors[f"{layer}.quant_bias"][CHANNEL] = amount / steps[CHANNEL]
    else:
        bias = torch.zeros(len(found.tensors[f"{layer}.weight"]))
        put(found, f"{layer}.bias", "FLOAT", bias.index_fill_(0, torch.tensor(CHANNEL), amount))


@pytest.fixture(scope="module", params=CASES)
def llm(request, driver, tmp_path_factory):
    (device, name, label), folder = request.param, tmp_path_factory.mktemp("smoothed")
    generator = torch.Generator().manual_seed(0)
    with _export(folder, name, label) as found:
        for norm, weight in list(found.tensors.items()):
            if norm.endswith("layernorm.weight"):
                bias = torch.randn(len(weight), generator=generator).half() / 2
                put(found, norm.replace(".weight", ".bias"), "FLOAT", bias)
        # For one token the first fused norm's sum overflows, and the next sum is back in range.
        found.tensors["model.embed_tokens.weight"][OVERFLOWING, CHANNEL] = 65472
        _add_to_output(found, "model.layers.0.self_attn.o_proj", 100)
        _add_to_output(found, "model.layers.0.mlp.down_proj", -300)
    with harness.load(driver(device), folder / "export", **OPTIONS) as call:
        yield SimpleNamespace(call=call, folder=folder / "export", operator=OPERATORS[label])


def test_each_norm_after_the_first_is_fused_and_adds_its_bias_once(llm):
    llm.call(offline.in_worker, offline.take_counters)
    errors = layer_errors(llm.call, llm.folder, *random_prompts([20], seed=0))
    assert llm.call(offline.in_worker, offline.take_counters)["kernels"][llm.operator] == 3
    assert sum(name.endswith("layernorm") for name in errors) == 3
    assert max(errors.values()) < 1, errors


def test_a_sum_that_overflows_within_a_fused_norm_fails_its_request_alone(llm):
    for prompts in [[20, OVERFLOWING, 21], [20, 21]], [[OVERFLOWING], [20]]:  # eager, and replayed
        answers = llm.call(offline.generate, prompts, 2)
        assert [answer.finish_reason for answer in answers] == ["error", "length"]


@pytest.mark.full
def test_a_range_that_bfloat16_would_move_is_not_fused(driver, tmp_path):
    with _export(tmp_path, "qwen3", "W8A8") as found:
        for part in "gate", "up":
            found.tensors[f"model.layers.0.mlp.{part}_proj.input_scale"] *= 1.001
    with harness.load(driver("sim-a2"), tmp_path / "export", dtype="bfloat16", **OPTIONS) as call:
        call(offline.in_worker, offline.take_counters)
        call(offline.generate, [[20, 21]], 1)
        assert call(offline.in_worker, offline.take_counters)["kernels"][OPERATORS["W8A8"]] == 2
