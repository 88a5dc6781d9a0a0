"""Adapters with other families, weights and ways to split a model."""

import copy
import shutil
import weakref
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import AutoModel, AutoModelForImageTextToText, AutoProcessor

from ascend_overlay.errors import OverlayError
from ascend_overlay.simulator.chips import GRAPHS
from tests.serving.lora.adapters import (
    RECIPES,
    Adapter,
    add_lora,
    assert_each_agrees,
    make_adapter,
    plan,
    serve,
)
from tests.serving.lora.test_serving import OPTIONS as SERVING_OPTIONS
from tests.serving.scenarios import DEVICES, case
from tests.serving.test_draft_checkpoints import _rotate
from tests.support import (
    drafts,
    harness,
    lockstep,
    new_weights,
    offline,
    pooling,
    speculation,
    vision,
)
from tests.support.agreement import assert_matches
from tests.support.models import random_prompts
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR, end_to_end_error
from tests.support.quantized_reference import reference

OPTIONS = SERVING_OPTIONS | {"kv_cache_memory_bytes": 2**26}
PROMPTS = random_prompts([3, 40, 170], seed=0)
TP, PP = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
FAMILIES = "qwen3-moe", "qwen2-moe", "qwen3.5", "qwen3-next", "granite", "deepseek-v3", "gemma3"


def _cases(in_ci, others):
    return [case(*x, full=x not in in_ci) for x in dict.fromkeys([*in_ci, *others])]


def _options(device, **others):
    return OPTIONS | {"dtype": "auto" if device == "cpu" else "float16"} | others


def _check(call, device, model, tuned):
    adapters = [tuned, Adapter(None, model), tuned]
    answers = call(serve, plan(adapters, PROMPTS, 8))
    assert_each_agrees(model, adapters, answers, exact=device == "cpu")


@pytest.mark.parametrize(
    "parts",
    _cases(
        [("cpu", "qwen3.5"), ("sim-a2", "deepseek-v3")],
        [
            *(("cpu", name) for name in (*FAMILIES, "deepseek-v2", "qwen2")),
            *(("sim-310p", name) for name in ("qwen3-moe", "qwen3.5", "deepseek-v3", "granite")),
            *(("sim-a2", name) for name in ("qwen3-moe", "qwen3-next")),
        ],
    ),
)
def test_the_attention_and_dense_layers_of_each_family(driver, checkpoint, adapter, parts):
    device, name = parts
    with harness.load(driver(device), checkpoint(name), **_options(device)) as call:
        _check(call, device, checkpoint(name), adapter(name, "dense"))


def test_experts_and_mlas_up_projection_are_refused_by_name(driver, checkpoint, tmp_path):
    model = checkpoint("deepseek-v3")
    targets = {
        "routed experts are not supported": {"target_parameters": ["experts.down_proj"]},
        "weights for model.layers.0.self_attn.kv_b_proj": {"target_modules": ["kv_b_proj"]},
    }
    with harness.load(driver("cpu"), model, **OPTIONS) as call:
        for number, (reason, settings) in enumerate(targets.items()):
            settings = {"target_modules": ["o_proj"]} | settings
            made = make_adapter(model, tmp_path / str(number), **settings)
            with pytest.raises(OverlayError, match=reason):
                call(add_lora, made.lora)


@pytest.mark.parametrize(
    "parts",
    _cases(
        [("sim-310p", "tp", "qwen3-one-kv")],
        [
            ("cpu", "pp", "qwen3"),
            *(("cpu", "tp", x) for x in ("llama", "qwen3-next", "qwen3.5", "granite")),
            *(("cpu", "tp", x) for x in ("deepseek-v3", "qwen2-moe")),
            *(("sim-a2", split, "qwen3") for split in ("tp", "pp")),
        ],
    ),
)
def test_a_split_model(driver, checkpoint, adapter, parts):
    device, split, name = parts
    options = _options(device, **TP if split == "tp" else PP)
    with offline.engine(driver(device), checkpoint(name), **options) as call:
        # Every worker answers this, and none may leave an answer for the next step to find.
        (failed,) = call(serve, plan([adapter("qwen3-deep", "q-v")], PROMPTS[:1], 1))
        assert "is for another model" in failed
        _check(call, device, checkpoint(name), adapter(name, "dense"))


@pytest.mark.parametrize("parts", _cases([("sim-a2",)], [("cpu",)]))
def test_data_parallel_engines_stay_in_step_when_one_has_an_adapter(
    driver, checkpoint, adapter, parts
):
    (device,), model = parts, checkpoint("qwen3-moe")
    adapters = [adapter("qwen3-moe", "dense"), Adapter(None, model)]
    planned = plan(adapters[:1], PROMPTS[1:2], 10), plan(adapters[1:], PROMPTS[:1], 5)
    options = _options(device, enable_expert_parallel=True)
    with lockstep.engines(driver(device), model, **options) as call:
        served = call.serve(*planned, counting=device != "cpu")
    assert_each_agrees(model, adapters, [x.answers[0] for x in served], exact=device == "cpu")
    assert any(step["is_dummy"] for step in served[1].steps)
    for engine in served if device != "cpu" else ():
        assert all(GRAPHS in step["launches"] for step in engine.steps[1:10])


@pytest.mark.full
def test_under_sequence_parallelism_attention_takes_adapters_and_shared_experts_do_not(
    driver, checkpoint, adapter, tmp_path
):
    model = checkpoint("deepseek-v3")
    tuned = make_adapter(model, tmp_path, target_modules=["q_a_proj", "q_b_proj", "o_proj"])
    options = OPTIONS | TP | {"enable_expert_parallel": True}
    with lockstep.engines(driver("cpu"), model, **options) as call:
        served = call.serve(plan([tuned], PROMPTS[:1], 4), plan([tuned] * 2, PROMPTS[1:], 6))
        with pytest.raises(OverlayError, match=r"No layer here takes .*shared_experts"):
            call(add_lora, adapter("deepseek-v3", "dense").lora)
    assert_each_agrees(model, [tuned] * 3, served[0].answers + served[1].answers, exact=True)


@pytest.mark.parametrize(
    "parts",
    _cases(
        [("sim-310p", "qwen3-mixed")],
        [("cpu", "qwen3-mixed"), ("sim-a2", "qwen3-mixed"), *((x, "awq") for x in DEVICES)],
    ),
)
def test_quantized_weights(driver, export, quantized, tmp_path, parts):
    """Nothing can be merged into these, so the reference adds to each layer's output."""
    device, name = parts
    folder = quantized(name) if name == "awq" else export(name)
    int8_cache = name == "qwen3-mixed" and device != "sim-310p"
    _, model = reference(str(folder), int8_cache)
    floats = copy.deepcopy(model.config)
    vars(floats).pop("quantization_config", None)
    type(model)(floats).save_pretrained(tmp_path / "floats")
    tuned = make_adapter(tmp_path / "floats", tmp_path, **RECIPES["dense"])
    with harness.load(driver(device), folder, **OPTIONS) as call:
        answers = call(serve, plan([tuned] * 3, PROMPTS, 8))
    assert end_to_end_error(folder, answers, int8_cache) > 3 * MEAN_LOGPROB_ERROR
    with _added_to(model, load_file(tuned.folder / "adapter_model.safetensors")):
        assert end_to_end_error(folder, answers, int8_cache) < MEAN_LOGPROB_ERROR


def _added_to(model, tensors):
    hooks = ExitStack()
    for name in (x.removesuffix(".lora_A.weight") for x in tensors if "lora_A" in x):
        delta = tensors[f"{name}.lora_B.weight"] @ tensors[f"{name}.lora_A.weight"]
        layer = model.get_submodule(name.removeprefix("base_model.model."))
        hooks.enter_context(layer.register_forward_hook(lambda _, x, y, d=delta: y + x[0] @ d.T))
    return hooks


def test_an_export_that_quarot_has_rotated_is_refused(driver, checkpoint, tmp_path):
    _rotate(checkpoint("qwen3"), tmp_path / "export")
    with (
        pytest.raises(OverlayError, match=r"QuaRot has rotated .* without --enable-lora"),
        harness.load(driver("cpu"), tmp_path / "export", **OPTIONS),
    ):
        pass


@pytest.mark.parametrize(
    "parts", _cases([("sim-310p", "ngram")], [("cpu", "draft_model"), ("sim-a2", "eagle3")])
)
def test_drafts_are_verified_with_each_requests_adapter(driver, tmp_path, parts):
    device, method = parts
    model, config = drafts.save_pair(method.replace("ngram", "eagle3"), "qwen3", tmp_path / "pair")
    config = speculation.NGRAM if method == "ngram" else config | {"num_speculative_tokens": 2}
    tuned = make_adapter(model, tmp_path, **RECIPES["all"])
    adapters = [tuned, Adapter(None, model), tuned]
    options = _options(device, speculative_config=config, cudagraph_capture_sizes=[12])
    with harness.load(driver(device), model, **options) as call:
        answers = call(speculation.generate, PROMPTS, 10, loras=[x.lora for x in adapters])
        _, accepted = call(speculation.acceptance)
    assert_each_agrees(model, adapters, answers, exact=device == "cpu")
    assert accepted > 6


@pytest.mark.parametrize(
    "parts",
    _cases([("cpu", "qwen3-embed")], [("sim-310p", "qwen3-embed"), ("sim-a2", "qwen3-embed")]),
)
def test_an_embedding_model(driver, checkpoint, tmp_path, parts):
    device, model = parts[0], checkpoint(parts[1])
    tuned = make_adapter(model, tmp_path, AutoModel, **RECIPES["all"])
    options = _options(device, runner="pooling", skip_tokenizer_init=False)
    with harness.load(driver(device), model, **options) as call:
        found, _ = call(offline.pool, PROMPTS[1:2] * 2, "embed", [tuned.lora, None])
    states = [
        pooling.reference(x, False)(torch.tensor(PROMPTS[1:2]))[0] for x in (tuned.merged, model)
    ]
    expected = functional.normalize(torch.cat(states)[:, -1])
    assert (torch.tensor(found) - expected).norm(dim=1).max() < (1e-4 if device == "cpu" else 0.05)
    assert (expected[0] - expected[1]).norm() > 0.2


@pytest.mark.parametrize("parts", _cases([("cpu", "qwen3-vl")], [("sim-310p", "qwen2.5-vl")]))
def test_a_vision_models_text_layers_and_not_its_encoder(driver, checkpoint, tmp_path, parts):
    device, model, auto = parts[0], checkpoint(parts[1]), AutoModelForImageTextToText
    tuned = make_adapter(model, tmp_path, auto, **RECIPES["q-v"])
    tower = make_adapter(model, tmp_path / "tower", auto, target_modules=["qkv"])
    AutoProcessor.from_pretrained(model).save_pretrained(tuned.merged)
    asked = vision.prompt(5, vision.picture(96, 64, seed=0), 7, seed=0)
    options = _options(device, skip_tokenizer_init=False, limit_mm_per_prompt={"video": 0})
    with harness.load(driver(device), model, **options) as call:
        allowed = {"allowed_token_ids": list(range(5, 512))}  # as a picture's mark is no text
        answers = call(offline.generate, [asked] * 2, 6, loras=[tuned.lora, None], **allowed)
        with pytest.raises(OverlayError, match=r"No layer here takes .*visual.blocks.0.attn.qkv"):
            call(add_lora, tower.lora)
    assert answers[0].tokens != answers[1].tokens
    for folder, answer in zip((tuned.merged, model), answers, strict=True):
        expected = vision.reference_logprobs(folder, asked, answer).clone()
        expected[:, :5] = -100
        assert_matches(answer, expected, exact=device == "cpu")


@pytest.mark.parametrize("parts", _cases([("sim-310p",)], [("sim-a2",)]))
def test_an_adapter_that_overflows_fails_its_own_requests(
    driver, checkpoint, adapter, tmp_path, parts
):
    """Its A overflows for every token of the batch, and its B would hide that."""
    model, good = checkpoint("qwen3"), adapter("qwen3", "all")
    huge = make_adapter(model, tmp_path, **RECIPES["q-v"])
    tensors = load_file(file := huge.folder / "adapter_model.safetensors")
    save_file({n: x.sign() * (3e4 if "_A" in n else 1e-6) for n, x in tensors.items()}, file)
    adapters = [good, huge, Adapter(None, model)]
    with harness.load(driver(parts[0]), model, **_options(parts[0])) as call:
        first, failed, last = call(serve, plan(adapters, PROMPTS, 4))
    assert "float16 overflow" in failed
    assert_each_agrees(model, adapters[::2], [first, last], exact=False)


def _slots_held_after_falling_asleep():
    """For each of two layers' four A and seven B."""
    slots = offline.in_worker(lambda x: list(map(weakref.ref, x.model_runner.adapters.tensors())))
    offline.newest().sleep(level=2)
    return [each() is not None for each in slots]


@pytest.mark.parametrize("parts", _cases([("sim-310p",)], [("cpu",), ("sim-a2",)]))
def test_adapters_outlast_sleep_and_new_weights(driver, checkpoint, tmp_path, parts):
    (device,), model = parts, checkpoint("qwen3")
    trained = new_weights.save_trained(model, tmp_path / "trained", 1, "")
    # With one seed, these are the same adapter.
    old, new = (make_adapter(x, tmp_path / x.name, **RECIPES["all"]) for x in (model, trained))
    options = _options(device, enable_sleep_mode=True)
    with harness.load(driver(device), model, **options) as call:
        _check(call, device, model, old)
        shutil.rmtree(old.folder)
        assert call(_slots_held_after_falling_asleep) == [False] * 22
        with pytest.raises(OverlayError, match="Wake it first"):
            call(add_lora, new.lora)
        call(new_weights.llm, "wake_up", tags=["weights"])
        call(new_weights.send, trained)
        assert call(add_lora, new.lora)
        call(new_weights.llm, "wake_up", tags=["kv_cache"])
        _check(call, device, trained, new._replace(lora=old.lora))


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("deepseek-v4", "LoRA is not supported for DeepseekV4ForCausalLM"),
        ("gemma4-moe", "whose keys are also its values"),
    ],
)
def test_a_model_that_takes_no_adapters_is_refused_by_name(driver, checkpoint, name, reason):
    driver("cpu")(_assert_refused, str(checkpoint(name)), reason)


def _assert_refused(model, reason):
    with pytest.raises((OverlayError, ValueError), match=reason):  # vLLM's cannot be pickled
        offline.start(model, **OPTIONS)
