"""Quantized models that take pictures or sounds, or that embed or score."""

from functools import cache

import pytest
import torch
from torch.nn import functional
from vllm.config import PoolerConfig

from tests.serving.scenarios import CHUNK, DEVICES, case
from tests.serving.test_other_tasks import _check_scores, _options
from tests.serving.test_quantized import _quantized_weight_bytes
from tests.serving.test_two_way_images import OPTIONS as PICTURE_OPTIONS
from tests.support import exports, formats, gemma, harness, offline, pooling
from tests.support.agreement import assert_matches
from tests.support.format_reference import Checkpoint
from tests.support.models import letter_tokenizer, random_prompts
from tests.support.modelslim import export_with_pictures, linear_step
from tests.support.quantized_reference import reference
from tests.support.vision import picture
from tests.sweep.fixture import SAMPLING, Fixture, text_request

VL_MOE, ASR, OCR, KIMI = GENERATIVE = [
    f"{name}ForConditionalGeneration"
    for name in ("Qwen3VLMoe", "Qwen3ASR", "PaddleOCRVL", "KimiK25")
]
RERANKER, REWARD = POOLING = ["Qwen3VLForSequenceClassification", "Qwen2ForRewardModel"]
IN_CI = {("cpu", KIMI), ("cpu", ASR), ("cpu", RERANKER)}


def _cases(names):
    return [case(x, name, full=(x, name) not in IN_CI) for name in names for x in DEVICES]


def _round_to_int8(model):
    """So that quantizing changes no weight, and transformers stays the reference."""
    for weight in (x for x in model.state_dict().values() if x.dim() in (2, 3)):
        step = weight.abs().amax(-1, keepdim=True) / 127
        weight.copy_((weight / step).round() * step)


@pytest.fixture(scope="module")
def fixtures(tmp_path_factory):
    return cache(lambda name: Fixture(name, tmp_path_factory.mktemp(name), _round_to_int8))


def _export(fixture, folder, rounds_inputs):
    with exports.edited(fixture.folder, folder) as found:
        exports.unstack_experts(found, inputs_first=True)
        (exports.quantize_by_token if rounds_inputs else exports.quantize_only_weights)(found)
    return folder


def _check_answers(driver, device, fixture, folder, exact):
    requests = [fixture.media_request(CHUNK - 5, 5, seed=0), text_request(9)]
    with harness.load(driver(device), folder, **_options(device, fixture)) as call:
        answers = call(offline.generate, requests, 8, **SAMPLING)
        assert call(offline.in_worker, _float_layers) == []
    for request, answer in zip(requests, answers, strict=True):
        assert_matches(answer, fixture.logprobs(request, answer), exact)


def _float_layers(worker):
    """Those that every recipe quantizes, but that are held in floats."""
    from ascend_overlay.weights.quant_weight import ReadsOwnTensors

    layers = {
        name: layer.quant_method
        for name, layer in worker.get_model().named_modules()
        if "model.layers." in name and name.endswith((".o_proj", ".routed_experts"))
    }
    assert layers
    return [name for name, method in layers.items() if not isinstance(method, ReadsOwnTensors)]


@pytest.mark.parametrize("way", _cases(GENERATIVE))
def test_an_export_with_a_tower(driver, fixtures, tmp_path, way):
    device, fixture = way[0], fixtures(way[1])
    folder = _export(fixture, tmp_path / "export", rounds_inputs=device != "cpu")
    _check_answers(driver, device, fixture, folder, exact=device == "cpu")


@pytest.mark.parametrize("way", _cases(POOLING))
def test_an_export_that_scores(driver, fixtures, tmp_path, way):
    device, fixture = way[0], fixtures(way[1])
    requests = [text_request(2), text_request(CHUNK + 9)]
    if fixture.medium:
        requests.append(fixture.media_request(CHUNK - 5, 5, seed=0))
    # The reference rounds no inputs, and one score has no mean over tokens to even that out.
    folder = _export(fixture, tmp_path / "export", rounds_inputs=False)
    with harness.load(driver(device), folder, **_options(device, fixture)) as call:
        _check_scores(call, device, fixture, requests)
        assert call(offline.in_worker, _float_layers) == []


def test_a_reranker_without_its_lm_head_is_refused(driver, fixtures, tmp_path):
    fixture = fixtures(RERANKER)
    with exports.edited(fixture.folder, folder := tmp_path / "export") as found:
        del found.tensors["lm_head.weight"], found.labels["lm_head.weight"]
        exports.quantize_by_token(found)
    with (
        pytest.raises(Exception, match=r"lacks lm_head\.weight"),
        harness.load(driver("cpu"), folder, **_options("cpu", fixture)),
    ):
        pass


def test_embeddings_through_a_sentence_transformers_dense_module(driver, quantized, tmp_path):
    with formats.rewritten(quantized("awq"), folder := tmp_path / "embedder"):
        letter_tokenizer().save_pretrained(folder)
        project = pooling.add_dense_module(folder, 256, 48)
    (prompt,) = random_prompts([17], seed=0)
    options = {"runner": "pooling", "pooler_config": PoolerConfig(task="embed")}
    options |= {"skip_tokenizer_init": False, "kv_cache_memory_bytes": 2**22, "max_model_len": 64}
    with harness.load(driver("cpu"), folder, **options) as call:
        (found,), _ = call(offline.pool, [prompt], "embed")
    model = pooling.reference(Checkpoint(folder).save_in_floats(), False)
    expected = project(model(torch.tensor([prompt])).last_hidden_state[0].mean(0))
    assert (torch.tensor(found) - functional.normalize(expected, dim=0)).norm() < 1e-4


def test_a_quantized_encoder_is_refused(driver, checkpoint, tmp_path):
    with exports.edited(checkpoint("bert-embed"), folder := tmp_path / "export") as found:
        exports.quantize_by_token(found)
    with (
        pytest.raises(Exception, match="is a quantized encoder"),
        harness.load(driver("cpu"), folder, skip_tokenizer_init=False),
    ):
        pass


@pytest.mark.full
@pytest.mark.parametrize("name", gemma.WITH_PICTURES)
def test_an_export_of_gemma_with_pictures(driver, checkpoint, tmp_path, name):
    with exports.edited(checkpoint(name), folder := tmp_path / "export") as found:
        exports.quantize_only_weights(found)
    request = gemma.prompt(name, 9, picture(90, 90, 3), 2, seed=0)
    with harness.load(driver("cpu"), folder, **PICTURE_OPTIONS) as call:
        (answer,) = call(offline.generate, [request], 6, logit_bias=gemma.NO_MARKS)
        assert call(offline.in_worker, _float_layers) == []
    twin = Checkpoint(folder).save_in_floats()
    expected = gemma.reference_logprobs(twin, request, answer).clone()
    expected[:, list(gemma.NO_MARKS)] = -100
    assert_matches(answer, expected, exact=True)


@pytest.mark.full
def test_kimi_as_it_is_published(driver, tmp_path):
    """Only its experts are in int4, and the settings are in its text_config."""

    def round_to_int4(model):
        for name, weight in model.state_dict().items():
            if ".experts." in name:  # the package's step is a group's largest value over 7.5
                values = torch.randint(-7, 8, weight.shape).float()
                values[..., ::32] = -7.5
                weight.copy_(values / 64)

    fixture = Fixture(KIMI, tmp_path / "floats", round_to_int4)
    with formats.rewritten(fixture.folder, folder := tmp_path / "int4") as found:
        others = {x: found.tensors.pop(x) for x in list(found.tensors) if ".experts." not in x}
        sizes = {"re:.*down_proj": 16, "Linear": 32}  # an expert has 16 channels
        formats.compressed(found, {x: ("W4A16", {"group_size": n}) for x, n in sizes.items()})
        found.tensors |= others
        found.config["text_config"]["quantization_config"] = found.config.pop("quantization_config")
    for name, weight in fixture.reference.state_dict().items():
        if ".experts." in name:
            weight[..., ::32] = -8 / 64  # to which -7.5 steps are rounded
    request = fixture.media_request(9, 5, seed=0)
    with harness.load(driver("cpu"), folder, **_options("cpu", fixture)) as call:
        (answer,) = call(offline.generate, [request], 8, **SAMPLING)
        assert call(offline.in_worker, _quantized_weight_bytes)
    assert_matches(answer, fixture.logprobs(request, answer), exact=True)


@pytest.mark.full
def test_qwen3_vl_moe_from_the_real_modelslim(driver, tmp_path):
    fixture = Fixture(VL_MOE, tmp_path / "floats")
    floats = "*linear_fc2", "*merger*"
    steps = [
        linear_step("W8A8", exclude=["*experts*", *floats]),
        linear_step("W8A8_DYNAMIC", "*experts*"),
    ]
    folder = export_with_pictures(fixture.folder, tmp_path / "export", "Qwen3-VL-30B-A3B", steps)
    _, fixture.reference = reference(str(folder), False)
    for device in "sim-310p", "sim-a2":
        _check_answers(driver, device, fixture, folder, exact=False)
