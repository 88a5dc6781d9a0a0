"""Each family in the formats in which it is published, and as a ModelSlim export."""

from types import SimpleNamespace

import pytest

from tests.serving.scenarios import CHUNK, case
from tests.support import exports, formats, harness, offline, speculation
from tests.support.agreement import assert_agrees
from tests.support.drafting import DRAFTS, assert_drafts_agree, recorded
from tests.support.drafting import OPTIONS as DRAFT_OPTIONS
from tests.support.drafts import save_with_mtp
from tests.support.format_reference import Checkpoint
from tests.support.models import random_prompts
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR, end_to_end_error, layer_errors

OPTIONS = {"max_model_len": 256, "max_num_batched_tokens": CHUNK, "kv_cache_memory_bytes": 2**24}
PROMPTS = random_prompts([3, 170], seed=1)
MTP = DRAFT_OPTIONS | {"speculative_config": {"method": "mtp", "num_speculative_tokens": DRAFTS}}
QUANTIZED_GAP = 0.1  # to the best draft of the dequantized model. Another token's is about 2.


def _quantize(floats, folder, recipe):
    if recipe != "modelslim":
        return formats.quantize(floats, folder, recipe)
    with exports.edited(floats, folder) as found:  # W8A16, which the dequantized model equals
        exports.quantize_by_token(found)
        found.labels.update({n: "W8A16" for n, label in found.labels.items() if label != "FLOAT"})
    return folder


@pytest.mark.parametrize(
    "setup",
    [
        case("cpu", "minimax-m2", "modelslim"),
        case("cpu", "minimax-m2", "fp8", full=True),
        case("cpu", "mixtral", "awq", full=True),
        case("cpu", "glm5-shared", "modelslim", full=True),
        case("cpu", "glm5", "fp8", full=True),
        case("cpu", "deepseek-v3", "gptq", full=True),
        case("cpu", "gemma3", "compressed-w4a16", full=True),
        case("cpu", "qwen3.5", "gptq", full=True),
    ],
)
def test_it_equals_the_dequantized_model(driver, checkpoint, tmp_path, setup):
    device, name, recipe = setup
    folder = _quantize(checkpoint(name), tmp_path / "quantized", recipe)
    with harness.load(driver(device), folder, **OPTIONS) as call:
        answers = call(offline.generate, PROMPTS, 6)
    assert_agrees(Checkpoint(folder).save_in_floats(), answers, exact=device == "cpu")


def test_deepseek_in_w4a8_by_group_with_an_int8_cache_and_mtp(driver, tmp_path):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "initializer_range": 0.03}
    sizes |= {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2}
    floats = save_with_mtp("deepseek-v3", tmp_path / "floats", **sizes)
    with exports.edited(floats, folder := tmp_path / "export") as found:
        exports.quantize_by_token(found)
        # As published: int4 experts but for the MTP layer's, and here one dense layer too.
        chosen = ("layers.1.mlp.experts.", "layers.0.mlp.")
        layers = [x for x in formats.matrices(found.tensors) if any(y in x for y in chosen)]
        formats.int4_by_group(found, layers, 256)
        exports.add_latent_ranges(found)
    with harness.load(driver("sim-a2"), folder, **MTP) as call:
        errors = layer_errors(call, folder, *random_prompts([40], seed=0))
        call(offline.in_worker, offline.take_counters)
        answers = call(speculation.generate, PROMPTS, 10)
        counts = call(offline.in_worker, offline.take_counters)
        drafted, accepted = call(speculation.acceptance)
        kernels = call(offline.in_worker, _kernels)
        cache_dtype = call(offline.in_worker, _cache_dtype, "model.layers.1.self_attn.attn")
    assert max(errors.values()) < 1, errors
    assert end_to_end_error(folder, answers, True) < MEAN_LOGPROB_ERROR
    assert cache_dtype == "torch.int8"
    assert 0 < accepted < drafted
    assert kernels["w4a8_by_group_experts"] == "npu_grouped_matmul (packed int4, scales by group)"
    assert kernels["w4a16_linear"] == "npu_weight_quant_batchmatmul (packed int4)"
    assert {"npu_grouped_matmul", "npu_weight_quant_batchmatmul"} <= counts["kernels"].keys()


def _kernels(worker):
    return worker.model_runner.resolver.names()


def _cache_dtype(worker, name):
    return str(worker.compilation_config.static_forward_context[name].kv_cache[0].dtype)


@pytest.mark.full
@pytest.mark.parametrize("recipe", ["fp8", "awq"])
def test_the_mtp_layer_of_another_format(driver, tmp_path, recipe):
    floats = save_with_mtp("glm4-moe", tmp_path / "floats", moe_intermediate_size=64)
    folder = formats.quantize(floats, tmp_path / "quantized", recipe)
    with harness.load(driver("cpu"), folder, **MTP) as call:
        answers, proposals = call(recorded, speculation.generate, PROMPTS, 10)
    assert_agrees(twin := Checkpoint(folder).save_in_floats(), answers, exact=True)
    llm = SimpleNamespace(device="cpu", method="mtp", folder=twin)
    assert_drafts_agree(llm, answers, proposals, QUANTIZED_GAP)
