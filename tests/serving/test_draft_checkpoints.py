"""Drafts beside ModelSlim exports and on several workers, and the drafts that are refused."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from ascend_overlay.errors import OverlayError
from tests.serving.scenarios import case
from tests.support import harness, lockstep, offline, speculation, vision
from tests.support.agreement import assert_agrees, assert_matches
from tests.support.drafting import (
    DRAFTS,
    OPTIONS,
    assert_drafts_agree,
    record,
    recorded,
    take_records,
)
from tests.support.drafts import save_pair, save_with_mtp
from tests.support.exports import edited, put, quantize_by_token
from tests.support.models import random_prompts
from tests.support.stepping import Planned

PROMPTS = random_prompts([3, 124], seed=1)
MTP = {"method": "mtp", "num_speculative_tokens": DRAFTS}
CACHE_STEP = 0.04
_FEW = {"max_tokens": 4, "logprobs": 0}
QUANTIZED_GAP = 0.1  # to the float model's best draft. Another token's is about 2.


@pytest.mark.parametrize(
    "setup",
    [
        case("cpu", "deepseek-v3"),
        case("cpu", "qwen3.5", full=True),
        case("sim-310p", "qwen3.5", full=True),
        case("sim-a2", "deepseek-v3", full=True),
    ],
)
def test_an_exports_mtp_layer_has_its_own_labels_and_cache_scales(driver, tmp_path, setup):
    device, name = setup
    floats = save_with_mtp(name, tmp_path / "floats")
    layer = "mtp.layers.0" if name == "qwen3.5" else "model.layers.2"
    with edited(floats, tmp_path / "export") as found:
        if name == "deepseek-v3":
            _as_after_quarot(found, layer)
        kept = {n: x for n, x in found.tensors.items() if n.startswith((f"{layer}.self", "rot."))}
        _quantize_all_but(found, kept)
        _add_cache_scales(found, layer, name)
    options = OPTIONS | {"speculative_config": MTP}
    with harness.load(driver(device), tmp_path / "export", **options) as call:
        answers, proposals = call(recorded, speculation.generate, PROMPTS, 12)
        facts = call(offline.in_worker, _facts)
    llm = SimpleNamespace(device=device, method="mtp", folder=floats)
    assert_drafts_agree(llm, answers, proposals, QUANTIZED_GAP)
    assert facts.quantized >= {"gate_up_proj", "down_proj"}
    assert "o_proj" not in facts.quantized
    assert facts.int8_caches == ([] if device == "sim-310p" else [f"{layer}.self_attn.attn"])
    assert facts.shares_head == (name == "qwen3.5")


def _quantize_all_but(found, kept):
    for name in kept:
        del found.tensors[name]
    quantize_by_token(found)
    for name, tensor in kept.items():
        put(found, name, "FLOAT", tensor)


def _as_after_quarot(found, layer):
    """The layer takes its states in another order, and has a head of its own. Its drafts stay."""
    tensors, size = found.tensors, found.config["hidden_size"]
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    tensors["rot.weight"] = torch.eye(size)[order]
    tensors[f"{layer}.hnorm.weight"] = tensors[f"{layer}.hnorm.weight"][order]
    merge = f"{layer}.eh_proj.weight"
    tensors[merge] = tensors[merge][:, [*range(size), *(size + order).tolist()]]
    tensors[f"{layer}.shared_head.head.weight"] = 2 * tensors["lm_head.weight"]


def _add_cache_scales(found, layer, name):
    prefixes, label, shape = ["fa_k."], "FAQuant", (1, 1)
    if name == "qwen3.5":
        prefixes, label, shape = ["k_proj.kv_cache_", "v_proj.kv_cache_"], "C8", (2 * 256,)
    for prefix in prefixes:
        put(found, f"{layer}.self_attn.{prefix}scale", label, torch.full(shape, CACHE_STEP))
        put(found, f"{layer}.self_attn.{prefix}offset", label, torch.zeros(shape))


def _facts(worker):
    from ascend_overlay.weights.linear import QuantizedLinear

    draft, layers = worker.model_runner.drafter.model, worker.compilation_config
    return SimpleNamespace(
        quantized={
            name.rpartition(".")[2]
            for name, layer in draft.named_modules()
            if isinstance(getattr(layer, "quant_method", None), QuantizedLinear)
        },
        int8_caches=[
            name
            for name, layer in layers.static_forward_context.items()
            if hasattr(layer, "kv_cache") and layer.kv_cache[0].dtype == torch.int8
        ],
        shares_head=not getattr(draft, "has_own_lm_head", False),
    )


@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu", "sim-310p"])
def test_a_multimodal_checkpoint_drafts_for_text_and_after_a_picture(driver, tmp_path, device):
    folder = save_with_mtp("qwen3.5-vl", tmp_path)
    asked = vision.prompt(5, vision.picture(130, 90, 0), 9, seed=0)
    options = OPTIONS | {"speculative_config": MTP, "skip_tokenizer_init": False}
    options["limit_mm_per_prompt"] = {"image": 1, "video": 0}
    with harness.load(driver(device), folder, **options) as call:
        answers, proposals = call(recorded, speculation.generate, PROMPTS, 8)
        (answer,) = call(speculation.generate, [asked], 12)
    assert_drafts_agree(
        SimpleNamespace(device=device, method="mtp", folder=folder), answers, proposals
    )
    assert_matches(answer, vision.reference_logprobs(folder, asked, answer), exact=device == "cpu")


def test_an_eagle3_head_in_floats_is_fitted_to_an_export_after_quarot(driver, tmp_path):
    floats, config = save_pair("eagle3", "qwen3", tmp_path / "floats")
    _rotate(floats, export := tmp_path / "export")
    config["num_speculative_tokens"] = DRAFTS
    with harness.load(driver("cpu"), export, speculative_config=config, **OPTIONS) as call:
        answers, proposals = call(recorded, offline.generate, PROMPTS, 6)
    assert_agrees(floats, answers, exact=True)
    llm = SimpleNamespace(device="cpu", method="eagle3", folder=floats)
    assert_drafts_agree(llm, answers, proposals)


def _rotate(floats, export):
    """Permute the residual stream, which is a rotation that leaves every weight exact."""
    with edited(floats, export) as found:
        size = found.config["hidden_size"]
        order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
        for name, tensor in found.tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                found.tensors[name] = tensor[order]
            elif not name.endswith(("q_norm.weight", "k_norm.weight")):
                found.tensors[name] = tensor[..., order]
        file = "optional/quarot.safetensors"
        found.labels["optional"] = {"quarot": {"rotation_map": {"global_rotation": file}}}
    (export / "optional").mkdir()
    save_file({"global_rotation": torch.eye(size)[:, order].contiguous()}, export / file)


@pytest.mark.parametrize(
    "setup",
    [
        case("sim-a2", "mtp", "qwen3.5-moe", full=True),
        case("sim-310p", "eagle3", "qwen3", full=True),
        case("cpu", "draft_model", "qwen3", full=True),
    ],
)
def test_a_draft_is_divided_among_tensor_parallel_ranks(driver, tmp_path, setup):
    device, method, name = setup
    folder, config = save_pair(method, name, tmp_path)
    config |= {"num_speculative_tokens": DRAFTS, "draft_tensor_parallel_size": 1}
    options = OPTIONS | {"tensor_parallel_size": 2, "enable_expert_parallel": method == "mtp"}
    if device == "sim-a2":  # ten tokens cannot average out one that bfloat16 routes otherwise
        options["dtype"] = "float16"
    with offline.engine(driver(device), folder, speculative_config=config, **options) as call:
        answers, proposals = call(recorded, speculation.generate, PROMPTS, 10)
        replays = call(offline.in_workers, _has_graphs)
    assert_agrees(folder, answers, exact=device == "cpu")
    llm = SimpleNamespace(device=device, method=method, folder=folder)
    assert_drafts_agree(llm, answers, proposals)
    assert replays == [device == "sim-a2"] * 2


@pytest.mark.parametrize(
    "setup",
    [
        case("sim-a2", "mtp", "deepseek-v3"),
        case("sim-310p", "mtp", "qwen3-next", full=True),
        case("cpu", "mtp", "qwen3-next", full=True),
        case("cpu", "eagle3", "qwen3-moe", full=True),
    ],
)
def test_data_parallel_engines_draft_together_while_one_is_idle(driver, tmp_path, setup):
    device, method, name = setup
    folder, config = save_pair(method, name, tmp_path)
    options = OPTIONS | {"enable_expert_parallel": device != "sim-310p"}
    options |= {"speculative_config": config | {"num_speculative_tokens": DRAFTS}}
    options |= {"cudagraph_capture_sizes": [1 + DRAFTS, 2 * (1 + DRAFTS)]}
    options |= {} if device == "cpu" else {"dtype": "float16"}
    first, second, third = random_prompts([3, 40, 9], seed=5)
    planned = (
        [Planned(first, {"max_tokens": 12, "logprobs": 0}), Planned(second, _FEW)],
        [Planned(third, _FEW, arrives=2)],
    )
    with lockstep.engines(driver(device), folder, **options) as call:
        call(offline.in_workers, record)
        served = call.serve(*planned)
        records = call(offline.in_worker, take_records)
        call(offline.in_worker, _count_eager_drafts)
        assert call(offline.in_worker, _has_graphs) == [device == "sim-a2"] * 2
        again = call.serve([Planned(first, _FEW)], [], counting=device != "cpu")
        eager = call(offline.in_worker, _eager_drafts)
    llm = SimpleNamespace(device=device, method=method, folder=folder)
    for engine, proposals in zip(served, records, strict=True):
        assert_agrees(folder, engine.answers, exact=device == "cpu")
        assert_drafts_agree(llm, engine.answers, dict(proposals))
    assert sum(step["is_dummy"] for step in served[1].steps) >= 4
    assert eager[0] == eager[1]
    if device == "sim-a2":
        assert eager[0] == 0  # the prompt has no more tokens than a decode
        assert all(step["waits"] == 0 for step in again[1].steps)


@pytest.mark.full
@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-next"])
def test_an_mtp_layer_drafts_on_tokens_that_are_split_among_workers(driver, tmp_path, name):
    folder, config = save_pair("mtp", name, tmp_path)
    options = OPTIONS | {"enable_expert_parallel": True, "tensor_parallel_size": 2}
    options |= {"speculative_config": config | {"num_speculative_tokens": DRAFTS}}
    first, second = random_prompts([3, 41], seed=5)
    with lockstep.engines(driver("cpu"), folder, **options) as call:
        call(offline.in_workers, record)
        served = call.serve([Planned(first, _FEW)], [Planned(second, _FEW, arrives=2)])
        records = call(offline.in_workers, take_records)
    llm = SimpleNamespace(device="cpu", method="mtp", folder=folder)
    for engine, by_worker in zip(served, records, strict=True):
        assert_agrees(folder, engine.answers, exact=True)
        for proposals in by_worker:
            assert_drafts_agree(llm, engine.answers, {tuple(x): made for x, made in proposals})


def _count_eager_drafts(worker):
    draft = worker.model_runner.drafter.draft
    draft.run = mock.Mock(wraps=draft.run)


def _eager_drafts(worker):
    return worker.model_runner.drafter.draft.run.call_count


def _has_graphs(worker):
    return worker.model_runner.drafter.graphs is not None


def test_drafts_that_cannot_be_served_are_refused_by_name(driver, checkpoint, tmp_path):
    two_layers = save_with_mtp("deepseek-v3", tmp_path / "two")
    config = json.loads((two_layers / "config.json").read_text())
    (two_layers / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 2}))
    with edited(checkpoint("deepseek-v3"), without_layer := tmp_path / "without") as found:
        found.config["num_nextn_predict_layers"] = 1
    eagle, eagles_config = save_pair("eagle", "qwen3", tmp_path / "eagle")
    _rotate(eagle, rotated := tmp_path / "rotated")
    dense, hybrid = checkpoint("qwen3"), str(checkpoint("qwen3.5"))
    for model, config, expected in [
        (dense, {"method": "mtp"}, "has no MTP layer"),
        (two_layers, {"method": "mtp"}, "Set num_speculative_tokens to 1"),
        (dense, {"model": hybrid}, "does not fit"),
        (dense, {"method": "draft_model", "model": hybrid}, "takes its MTP layer"),
        (dense, {"model": str(checkpoint("granite"))}, "has recurrent layers"),
        (dense, {"method": "draft_model", "model": str(rotated)}, "is quantized"),
        (without_layer, {"method": "mtp"}, "The export has no MTP layer"),
        (rotated, eagles_config, "QuaRot has rotated"),
    ]:
        options = OPTIONS | {"speculative_config": config | {"num_speculative_tokens": 2}}
        with pytest.raises(OverlayError, match=expected):
            driver("cpu")(offline.start, str(model), **options)


def _start_openpangu(model, **options):
    """Registers the config's class, which published checkpoints bring as their own code."""
    from transformers import AutoConfig, DeepseekV3Config

    class PanguConfig(DeepseekV3Config):
        model_type = "pangu_ultra_moe"

    AutoConfig.register(PanguConfig.model_type, PanguConfig, exist_ok=True)
    offline.start(model, **options)


def test_openpangus_mtp_is_refused_by_name(driver, tmp_path):
    file = save_with_mtp("deepseek-v3", tmp_path) / "config.json"
    names = {"architectures": ["PanguUltraMoEForCausalLM"], "model_type": "pangu_ultra_moe"}
    file.write_text(json.dumps(json.loads(file.read_text()) | names))
    with pytest.raises(OverlayError, match=r"openPangu's MTP layer.*ngram"):
        driver("cpu")(_start_openpangu, str(tmp_path), **OPTIONS | {"speculative_config": MTP})
