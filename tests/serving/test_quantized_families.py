"""Each family in the formats in which it is published, and as a ModelSlim export."""

import shutil
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from tests.serving.scenarios import CHUNK, case
from tests.serving.test_quantized import _quantized_weight_bytes
from tests.support import exports, formats, harness, offline, speculation
from tests.support.agreement import assert_agrees
from tests.support.drafting import DRAFTS, assert_drafts_agree, recorded
from tests.support.drafting import OPTIONS as DRAFT_OPTIONS
from tests.support.drafts import save_with_mtp
from tests.support.format_reference import Checkpoint
from tests.support.models import random_prompts, tiny_model
from tests.support.modelslim import C8, command_line, linear_step, run_tool, save_for_the_tool
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR, end_to_end_error, layer_errors

OPTIONS = {"max_model_len": 256, "max_num_batched_tokens": CHUNK, "kv_cache_memory_bytes": 2**24}
PROMPTS = random_prompts([3, 170], seed=1)
MTP = DRAFT_OPTIONS | {"speculative_config": {"method": "mtp", "num_speculative_tokens": DRAFTS}}
QUANTIZED_GAP = 0.1  # to the best draft of the dequantized model. Another token's is about 2.


def _quantize(floats, folder, recipe):
    with (exports.edited if recipe == "modelslim" else formats.rewritten)(floats, folder) as found:
        if found.config["model_type"] == "gemma4_text":
            exports.unstack_experts(found)
        formats.RECIPES.get(recipe, exports.quantize_only_weights)(found)
    return folder


FAMILIES = [
    ("cpu", "minimax-m2", "modelslim"),
    ("cpu", "gpt-oss", "mxfp4"),
    ("cpu", "gemma4-moe", "modelslim"),
]
MORE_FAMILIES = [
    *(("cpu", name, "modelslim") for name in ("glm5-shared", "gemma4")),
    *(("sim-a2", name, "modelslim") for name in ("glm5-shared", "minimax-m2", "gemma4-moe")),
    *((device, "gpt-oss", "mxfp4") for device in ("sim-310p", "sim-a2")),
    ("cpu", "minimax-m2", "fp8"),
    ("cpu", "mixtral", "gptq"),
    ("cpu", "glm5", "fp8"),
    ("cpu", "deepseek-v3", "gptq"),
    ("cpu", "gemma3", "compressed-w4a16"),
    ("cpu", "gemma4-moe", "compressed-w4a16"),
    ("cpu", "qwen3.5", "compressed-w4a16"),
]


@pytest.mark.parametrize(
    "setup", [case(*x, full=x in MORE_FAMILIES) for x in FAMILIES + MORE_FAMILIES]
)
def test_it_equals_the_dequantized_model(driver, checkpoint, tmp_path, setup):
    device, name, recipe = setup
    folder = _quantize(checkpoint(name), tmp_path / "quantized", recipe)
    with harness.load(driver(device), folder, **OPTIONS) as call:
        answers = call(offline.generate, PROMPTS, 6)
        held = call(offline.in_worker, _quantized_weight_bytes)
    assert bool(held) == (recipe not in ("fp8", "mxfp4"))
    assert_agrees(Checkpoint(folder).save_in_floats(), answers, exact=device == "cpu")


def test_a_buffer_that_modelslim_has_left_out(driver, checkpoint, tmp_path):
    with exports.edited(checkpoint("gemma4"), folder := tmp_path / "export") as found:
        del found.tensors[name := "model.layers.1.layer_scalar"], found.labels[name]
        exports.quantize_by_token(found)
    with (
        pytest.raises(Exception, match=f"lacks {name}.*from the float checkpoint"),
        harness.load(driver("cpu"), folder, **OPTIONS),
    ):
        pass


def test_a_head_that_differs_from_the_embedding_it_is_tied_to(driver, checkpoint, tmp_path):
    with exports.edited(checkpoint("gemma2"), folder := tmp_path / "export") as found:
        exports.quantize_by_token(found)
        head = 2 * found.tensors["model.embed_tokens.weight"]
        exports.put(found, "lm_head.weight", "FLOAT", head)
    with (
        pytest.raises(Exception, match=r"lm_head\.weight differs from the embedding"),
        harness.load(driver("cpu"), folder, **OPTIONS),
    ):
        pass


@pytest.mark.full
@pytest.mark.parametrize("split", [{}, {"enable_expert_parallel": True}], ids=["tensor", "expert"])
def test_mxfp4_on_two_workers(driver, checkpoint, tmp_path, split):
    folder = _quantize(checkpoint("gpt-oss"), tmp_path / "quantized", "mxfp4")
    with offline.engine(driver("cpu"), folder, tensor_parallel_size=2, **OPTIONS, **split) as call:
        answers = call(offline.generate, PROMPTS, 6)
    assert_agrees(Checkpoint(folder).save_in_floats(), answers, exact=True)


BY_THE_TOOL = {
    "mixtral": ("cpu", "sim-310p", "sim-a2"),
    "gpt-oss": ("cpu", "sim-310p", "sim-a2"),
    "gemma2": ("cpu", "sim-a2"),
    "gemma3": ("sim-a2",),
    "gemma4": ("cpu", "sim-a2"),
}


@pytest.fixture(scope="module")
def by_the_tool(tmp_path_factory):
    """W8A8 with C8: static in the first layer's attention, and by token elsewhere."""
    folder, static = tmp_path_factory.mktemp("by-the-tool"), "*.0.self_attn.*"
    steps = [linear_step("W8A8", static), linear_step("W8A8_DYNAMIC", exclude=[static]), C8]

    @cache
    def export(name):
        save_for_the_tool(tiny_model(name), floats := folder / f"{name}-floats")
        if name == "gemma4":
            return _gemma4_by_the_tool(floats, folder / name)
        run_tool(command_line(floats, folder / name, "default", steps))
        return folder / name

    return export


def _gemma4_by_the_tool(floats, folder):
    """The tool cannot calibrate with two head sizes, so the cache's scales are added here."""
    command = command_line(floats, folder, "default", [linear_step("W8A8_DYNAMIC")])
    run_tool(command, newer_transformers=True)
    left_out = exports.add_buffers(floats, folder)
    assert {name.rpartition(".")[2] for name in left_out} == {"layer_scalar"}
    with exports.edited(folder, with_c8 := folder.with_suffix(".c8")) as found:
        for name in [x for x in found.tensors if x.endswith(("k_proj.weight", "v_proj.weight"))]:
            scale, prefix = torch.full(found.tensors[name].shape[:1], 0.02), name[: -len("weight")]
            exports.put(found, f"{prefix}kv_cache_scale", "C8", scale)
            exports.put(found, f"{prefix}kv_cache_offset", "C8", torch.zeros_like(scale))
    return with_c8


@pytest.mark.parametrize(
    "setup", [case(x, name, full=True) for name, devices in BY_THE_TOOL.items() for x in devices]
)
def test_what_the_real_modelslim_exports(driver, by_the_tool, setup):
    device, folder = setup[0], by_the_tool(setup[1])
    with harness.load(driver(device), folder, **OPTIONS) as call:
        errors = layer_errors(call, folder, *random_prompts([40], seed=0))
        answers = call(offline.generate, PROMPTS, 8)
        cache_dtypes = call(offline.in_worker, _cache_dtypes)
    assert len(errors) >= 4
    assert max(errors.values()) < 1, errors
    assert (cache_dtypes == ["torch.int8"]) == (has_int8_cache := device != "sim-310p")
    assert end_to_end_error(folder, answers, has_int8_cache) < MEAN_LOGPROB_ERROR


def _cache_dtypes(worker):
    layers = worker.compilation_config.static_forward_context.values()
    return sorted({str(x.kv_cache[0].dtype) for x in layers if hasattr(x, "kv_cache")})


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


@pytest.mark.parametrize("recipe", ["fp8", pytest.param("awq", marks=pytest.mark.full)])
def test_the_mtp_layer_of_another_format(driver, tmp_path, recipe):
    floats = save_with_mtp("glm4-moe", tmp_path / "floats", moe_intermediate_size=64)
    with formats.rewritten(floats, folder := tmp_path / "quantized") as found:
        head = found.tensors.pop(name := "model.layers.2.shared_head.head.weight")
        found.tensors |= {name: head} if recipe == "fp8" else {}  # else it takes the target's
        formats.RECIPES[recipe](found)
    with harness.load(driver("cpu"), folder, **MTP) as call:
        answers, proposals = call(recorded, speculation.generate, PROMPTS, 10)
    assert_agrees(twin := Checkpoint(folder).save_in_floats(), answers, exact=True)
    draft = Checkpoint(formats.quantize(floats / "draft", tmp_path / "draft", recipe))
    shutil.copytree(draft.save_in_floats(), twin / "draft", dirs_exist_ok=True)
    llm = SimpleNamespace(device="cpu", method="mtp", folder=twin)
    assert_drafts_agree(llm, answers, proposals, QUANTIZED_GAP if recipe == "fp8" else None)
