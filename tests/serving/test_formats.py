"""Checkpoints in other formats than ModelSlim's, against plain implementations of them."""

import logging
import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, FalconConfig

from tests.serving.replays import assert_replays_like_eager_steps
from tests.serving.scenarios import CHUNK, DEVICES, case
from tests.serving.test_export_faults import _load
from tests.support import formats, harness, offline
from tests.support.agreement import assert_agrees
from tests.support.format_reference import Checkpoint
from tests.support.models import random_prompts
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR, end_to_end_error, layer_errors

OPTIONS = {"max_model_len": 256, "max_num_batched_tokens": CHUNK, "kv_cache_memory_bytes": 2**23}
PROMPTS = random_prompts([1, 40, 170], seed=1)
ROUNDS_INPUTS = ("compressed-mixed", "compressed-w8a8", "compressed-w4a8")
WIDENED = ("fp8", "compressed-fp8")
RECIPES = [name for name in formats.RECIPES if name != "mxfp4"]
IN_CI = {("cpu", "gptq-ordered"), ("sim-310p", "awq"), ("sim-a2", "compressed-mixed")}
# Elsewhere, only what runs other kernels than a case in CI does.
FULL = {("cpu", name) for name in RECIPES} | {
    *(("sim-a2", name) for name in ("awq", "gptq-ordered", "gptq-int8", "compressed-w4a8", "fp8")),
    *(
        ("sim-310p", name)
        for name in ("compressed-mixed", "compressed-w8a8", "gptq-ordered", "fp8")
    ),
}
SERVED = [
    (device, name) for device in DEVICES for name in RECIPES if (device, name) in IN_CI | FULL
]


@pytest.fixture(
    scope="module",
    params=[case(*x, full=x not in IN_CI, serving=x == ("cpu", "gptq-ordered")) for x in SERVED],
)
def llm(request, driver, quantized):
    device, name = request.param
    with harness.load(driver(device), quantized(name), **OPTIONS) as call:
        yield SimpleNamespace(call=call, device=device, name=name, folder=quantized(name))


def _assert_answers_agree(device, name, folder, answers):
    if name in ROUNDS_INPUTS:
        assert end_to_end_error(folder, answers, False) < MEAN_LOGPROB_ERROR
    else:
        assert_agrees(Checkpoint(folder).save_in_floats(), answers, exact=device == "cpu")


def test_each_layer_and_the_whole_model(llm):
    if llm.name not in WIDENED:
        errors = layer_errors(llm.call, llm.folder, *random_prompts([40], seed=0))
        assert len(errors) >= 9
        assert max(errors.values()) < 1, errors
    _assert_answers_agree(llm.device, llm.name, llm.folder, llm.call(offline.generate, PROMPTS, 8))


def test_weights_stay_quantized_and_the_chips_operators_run(llm):
    from tests.serving.test_quantized import _quantized_weight_bytes

    checkpoint, stored = Checkpoint(llm.folder), 0
    for layer in checkpoint.quantized if llm.name not in WIDENED else ():
        group = checkpoint.group_of(layer)
        bits = group["bits"] if "bits" in group else group["weights"]["num_bits"]
        count = checkpoint.tensors[f"{layer}.weight"].numel()
        stored += count if llm.device == "sim-310p" else count * bits // 8
    assert llm.call(offline.in_worker, _quantized_weight_bytes) == stored
    if llm.device == "cpu" or llm.name in WIDENED:
        return
    llm.call(offline.in_worker, offline.take_counters)
    llm.call(offline.generate, random_prompts([20], seed=2), 2)
    counts = llm.call(offline.in_worker, offline.take_counters)
    rounds_all = llm.name in ("compressed-w8a8", "compressed-w4a8")
    assert ("npu_weight_quant_batchmatmul" in counts["kernels"]) != rounds_all
    assert not [name for name in counts["kernels"] if "shift" in name]  # which would unpack
    # No operator takes the other experts at once, so the host must learn which have tokens.
    at_once = rounds_all or (llm.device == "sim-a2" and llm.name in ("awq", "compressed-mixed"))
    assert any("grouped_matmul" in name for name in counts["kernels"]) == at_once
    if at_once:
        assert_replays_like_eager_steps(llm, random_prompts([9] * 3, seed=3), 5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("device", "name", "options"),
    [
        ("sim-a2", "awq", {"quantization": "awq_marlin"}),
        ("cpu", "gptq-ordered", {"quantization": "gptq"}),
        ("cpu", "compressed-mixed", {"quantization": "ascend", "enable_expert_parallel": True}),
        ("cpu", "fp8", {"enable_expert_parallel": True}),
    ],
)
def test_on_two_workers(driver, quantized, device, name, options):
    options = OPTIONS | options | {"tensor_parallel_size": 2}
    with offline.engine(driver(device), quantized(name), **options) as call:
        answers = call(offline.generate, PROMPTS, 8)
    _assert_answers_agree(device, name, quantized(name), answers)


@pytest.fixture(scope="module")
def in_worker(driver, quantized):
    with harness.load(driver("cpu"), quantized("fp8"), **OPTIONS) as call:
        yield SimpleNamespace(call=call, run=lambda *args: call(offline.in_worker, *args))


def test_fp8_is_widened_with_a_line_on_its_memory(in_worker, quantized):
    answers = in_worker.call(offline.generate, PROMPTS, 8)
    _assert_answers_agree("cpu", "fp8", quantized("fp8"), answers)
    count = sum(x.numel() for x in Checkpoint(quantized("fp8")).stored.values() if x.itemsize == 1)
    (line,) = [x for x in in_worker.run(_log_of, str(quantized("fp8"))) if "Widening" in x]
    assert "FP8 weights to float32" in line
    assert f"take {4 * count / 2**20:.2f} MiB, against {count / 2**20:.2f} MiB" in line


@pytest.mark.parametrize(
    ("recipe", "flag", "expected"),
    [
        ("awq", "ascend", "ascend"),
        ("awq", "awq", "ascend"),
        ("gptq", "gptq_marlin", "ascend"),
        ("compressed-w8a8", "compressed-tensors", "ascend"),
        ("gptq", "awq", r"--quantization awq does not fit \S+, which is in gptq"),
        (None, "fp8", "has no quantization_config.*not quantized while loading"),
    ],
)
def test_the_flag(in_worker, quantized, recipe, flag, expected):
    assert re.search(expected, in_worker.run(_method_of, str(quantized(recipe)), flag))


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(name, marks=[pytest.mark.full] * (name != "awq"))
        for name in ("awq", "gptq-ordered", "fp8", "compressed-mixed")
    ],
)
def test_a_tensor_that_is_missing_misshapen_or_mistyped(in_worker, quantized, tmp_path, recipe):
    layers = ("0.self_attn.k_proj.", "1.self_attn.o_proj.", "1.mlp.experts.1.down_proj.")
    names = Checkpoint(quantized(recipe)).stored
    names = [x for x in names if any(y in x for y in layers[recipe == "awq" :]) and "bias" not in x]
    assert len(names) >= 6
    _assert_each_fault_is_named(in_worker, quantized(recipe), names, tmp_path)


def _assert_each_fault_is_named(in_worker, whole, names, tmp_path):
    changes = {
        "gone": None,
        "short": lambda x: x[:-1],
        "long": lambda x: torch.cat((x, x[:1])),
        "mistyped": lambda x: x.double(),
    }
    unnoticed = []
    for number, (name, fault) in enumerate((x, y) for x in names for y in changes):
        if fault == "mistyped" and name.endswith("weight_shape"):  # two numbers, of any type
            continue
        with formats.rewritten(whole, folder := tmp_path / str(number)) as found:
            tensor = found.tensors.pop(name)
            if changes[fault]:
                found.tensors[name] = changes[fault](tensor)
        outcome = in_worker.run(_load, str(folder))
        if name not in outcome or str(folder) not in outcome:
            unnoticed.append((name, fault, outcome))
    assert not unnoticed, "\n".join(map(str, unnoticed))


def test_an_expert_that_is_missing_with_its_scale(in_worker, quantized, tmp_path):
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    with formats.rewritten(quantized("fp8"), folder := tmp_path / "edited") as found:
        del found.tensors[name], found.tensors[f"{name}_scale_inv"]
    assert f"lacks {name}." in in_worker.run(_load, str(folder))


@pytest.mark.full
def test_damaged_mxfp4(in_worker, checkpoint, tmp_path):
    whole = formats.quantize(checkpoint("gpt-oss"), tmp_path / "whole", "mxfp4")
    assert in_worker.run(_load, str(whole)) == "loaded as modelslim"
    names = [x for x in Checkpoint(whole).stored if x.startswith("model.layers.1.mlp.experts.")]
    assert len(names) == 6
    _assert_each_fault_is_named(in_worker, whole, names, tmp_path)


@pytest.mark.parametrize(
    ("recipe", "changes", "expected"),
    [
        ("awq", {"group_size": 128}, r"scales has shape \[4, 256\], and the model needs \[2, "),
        ("gptq", {"bits": 8}, r"qweight has shape \[32, 256\], and the model needs \[64, "),
        ("fp8", {"weight_block_size": [64, 64]}, "weight_scale_inv has shape"),
        ("awq", {"quant_method": "gptq"}, "qweight has shape"),
        ("awq", {"quant_method": "fp8"}, "no tensor is stored as it says"),
    ],
)
def test_settings_that_do_not_fit_the_tensors(
    in_worker, quantized, tmp_path, recipe, changes, expected
):
    with formats.rewritten(quantized(recipe), folder := tmp_path / "edited") as found:
        found.config["quantization_config"] |= changes
    assert re.search(expected, in_worker.run(_load, str(folder)))


def test_a_model_that_rearranges_a_quantized_weight_is_refused(in_worker, tmp_path):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = FalconConfig(vocab_size=512, multi_query=False, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(floats := tmp_path / "floats")
    outcome = in_worker.run(_load, str(formats.quantize(floats, tmp_path / "awq", "awq")))
    assert "query_key_value.qweight is quantized, and vLLM's code for this model rear" in outcome


def _method_of(worker, folder, flag):
    from vllm import EngineArgs

    from ascend_overlay.errors import OverlayError

    arguments = EngineArgs(folder, skip_tokenizer_init=True, quantization=flag, **OPTIONS)
    try:
        return arguments.create_engine_config().model_config.quantization
    except OverlayError as error:
        return str(error)


def _log_of(worker, folder):
    from ascend_overlay.logger import logger

    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        assert _load(worker, folder) == "loaded as modelslim"
    finally:
        logger.removeHandler(handler)
    return lines
