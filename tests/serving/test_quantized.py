"""ModelSlim exports, against a plain implementation of the format."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from ascend_overlay.errors import OverlayError
from tests.serving.replays import assert_replays_like_eager_steps
from tests.serving.scenarios import CHUNK, DEVICES, case
from tests.support import harness, offline, vision
from tests.support.exports import BY_THE_TOOL, FROM_THE_FORMAT, edited
from tests.support.models import random_prompts
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR, end_to_end_error, layer_errors
from tests.support.quantized_reference import Export, reference
from tests.support.steps import decode_steps

# Each scheme and each kind of cache once.
IN_CI = {
    ("cpu", "qwen3-mixed"),
    ("sim-310p", "llama-c8"),
    ("sim-310p", "qwen3-moe"),
    ("sim-a2", "deepseek-v3"),
    ("sim-a2", "qwen3-moe"),
}
SERVED = [
    (device, name)
    for name in (*BY_THE_TOOL, *FROM_THE_FORMAT)
    for device in DEVICES
    if (device, name) != ("sim-310p", "deepseek-v3.2")
]
WITH_C8, WITH_FA = {"llama-c8", "qwen3-mixed", "glm4-moe-c8"}, {"deepseek-v3", "deepseek-v3.2"}
OPTIONS = {
    "max_model_len": 512,
    "max_num_batched_tokens": CHUNK,
    "kv_cache_memory_bytes": 2**25,
    "limit_mm_per_prompt": {"image": 0, "video": 0},
}
PROMPTS = random_prompts([1, 17, 129, 200, 321], seed=1)


def _has_int8_cache(device, name):
    return name in WITH_C8 | WITH_FA and device != "sim-310p"


@pytest.fixture(scope="module", params=[case(*pair, full=pair not in IN_CI) for pair in SERVED])
def llm(request, driver, export):
    device, name = request.param
    with harness.load(driver(device), export(name), **OPTIONS) as call:
        int8_cache = _has_int8_cache(device, name)
        yield SimpleNamespace(
            call=call, device=device, name=name, folder=export(name), int8_cache=int8_cache
        )


def test_each_layer_on_the_same_input(llm):
    errors = layer_errors(llm.call, llm.folder, *random_prompts([40], seed=0))
    assert len(errors) >= 5
    assert max(errors.values()) < 1, errors


def test_end_to_end_with_chunks_and_a_prefix_hit(llm):
    answers = llm.call(offline.generate, PROMPTS, 12)
    answers += llm.call(offline.generate, PROMPTS[-1:], 12)
    assert answers[-1].cached_tokens >= 256
    error = end_to_end_error(llm.folder, answers, llm.int8_cache)
    assert error < MEAN_LOGPROB_ERROR
    if llm.name in WITH_C8 | WITH_FA:  # the other kind of cache can be told from ours
        assert end_to_end_error(llm.folder, answers, not llm.int8_cache) > 1.5 * error


def test_the_cache_is_stored_as_planned(llm):
    facts = llm.call(offline.in_worker, offline.cache_facts)
    assert facts["bytes"] == facts["planned_bytes"]
    assert (llm.call(offline.in_worker, _last_cache_dtype) == "torch.int8") == llm.int8_cache
    if llm.name in WITH_C8:  # 2 layers, K and V
        channels = {"llama-c8": 64, "qwen3-mixed": 256, "glm4-moe-c8": 256}[llm.name]
        tokens = facts["shapes"][0][0] * facts["block_size"]
        assert tokens == 2**25 // (4 * channels * (1 if llm.int8_cache else 2))


def _last_cache_dtype(worker):
    layers = worker.compilation_config.static_forward_context
    return str([x for name, x in layers.items() if name.endswith(".attn")][-1].kv_cache[0].dtype)


def test_weights_stay_quantized_and_the_chips_operators_run(llm):
    export = Export(llm.folder)
    widening = {"W4A8_DYNAMIC": 2} if llm.device == "sim-310p" else {}
    stored = sum(
        x.nbytes * widening.get(export.labels[name], 1)
        for name, x in export.tensors.items()
        if name.endswith(".weight") and x.dtype == torch.int8
        if not name.endswith(("kv_b_proj.weight", "wk.weight", "lm_head.weight"))
        if "visual." not in name  # which is switched off
    )
    assert llm.call(offline.in_worker, _quantized_weight_bytes) == stored
    if llm.device == "cpu":
        return
    llm.call(offline.in_worker, offline.take_counters)
    llm.call(offline.generate, random_prompts([20], seed=2), 2)
    counts = llm.call(offline.in_worker, offline.take_counters)
    assert _operators(llm.device, llm.name, export) <= counts["kernels"].keys()
    assert counts["format_conversions"] == 0
    assert not [name for name in counts["kernels"] if "shift" in name]  # which would unpack


def _operators(device, name, export):
    on_a2 = device == "sim-a2"
    expected = set() if on_a2 and name == "qwen3-moe-rare" else {"npu_quant_matmul"}
    experts = {label for layer, label in export.labels.items() if ".experts." in layer}
    if experts:
        expected.add("npu_grouped_matmul" if on_a2 else "npu_quant_grouped_matmul_dequant")
        expected |= {"npu_moe_init_routing_v2", "npu_moe_token_unpermute"}
    if on_a2 and "W8A8_DYNAMIC" in experts:
        expected.add("npu_grouped_matmul_swiglu_quant")
    if name == "qwen3-mixed":
        expected.add("npu_weight_quant_batchmatmul")
    if name in ("llama-c8", "qwen2-biases", "qwen3-moe"):
        expected.add("npu_add_rms_norm_quant")
    if on_a2 and name in ("qwen2-biases", "qwen3-mixed", "qwen3-moe-rare", "deepseek-v3"):
        expected.add("npu_add_rms_norm_dynamic_quant")
    return expected


def _quantized_weight_bytes(worker):
    """Of the integer matrices that the kernels hold, in int8 or in packed int4."""
    import gc

    total = 0
    for each in gc.get_objects():
        kind = type(each).__name__
        if kind in ("QuantWeight", "PackedWeight") and not each.weight.is_floating_point():
            total += each.weight.nbytes
    return total


def test_decode_steps_are_lean_and_replays_give_the_eager_tokens(llm):
    if llm.device == "cpu":
        return
    if (llm.device, llm.name) == ("sim-310p", "qwen3-moe-rare"):  # whose experts are W8A16
        assert decode_steps(llm.call, 1, max_tokens=2)[-1]["by_layer"]
        return
    replayed = assert_replays_like_eager_steps(llm, random_prompts([9] * 5, seed=3), 6)
    eager = decode_steps(llm.call, 9, max_tokens=2)[-1]  # above the largest graph
    assert eager["by_layer"]
    for step in *replayed, eager:
        assert step["waits"] <= step["copies_to_host"] == 1
        assert step["copies_to_device"] <= 2
        assert step["format_conversions"] == 0


def test_saving_or_checksumming_an_export_is_refused(llm, tmp_path):
    refusals = llm.call(offline.in_worker, _refusals, str(tmp_path))
    assert ["is a quantized checkpoint" in refusal for refusal in refusals] == [True, True]
    assert not list(tmp_path.iterdir())


def _refusals(worker, folder):
    with pytest.raises(OverlayError) as saving:
        worker.save_sharded_state(folder)
    with pytest.raises(OverlayError) as summing:
        worker.compute_weight_checksums()
    return str(saving.value), str(summing.value)


def _way(device, name, **options):
    label = "-".join([device, name, *options])
    return pytest.param(device, name, options, id=label, marks=pytest.mark.full)


TP = {"tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("device", "name", "options"),
    [
        pytest.param("sim-a2", "llama-c8", TP, id="sim-a2-llama-c8-tp", marks=pytest.mark.serving),
        *(_way(device, "qwen2-biases", **TP) for device in DEVICES),
        _way("cpu", "qwen3-mixed", **TP),
        _way("sim-310p", "qwen3-moe", **TP),
        _way("sim-a2", "qwen3-moe", enable_expert_parallel=True, **TP),
        _way("cpu", "deepseek-v3", **TP),
        _way("cpu", "qwen3.5", **TP),
        _way("cpu", "qwen3-next", **TP),
        _way("cpu", "llama-c8", pipeline_parallel_size=2),
        _way("cpu", "qwen3-mixed", model_impl="transformers"),
        _way("cpu", "qwen3-moe", quantization="ascend"),
    ],
)
def test_other_ways_to_run_agree_with_one_worker(driver, export, device, name, options):
    with offline.engine(driver(device), export(name), **OPTIONS | options) as call:
        call(offline.in_workers, offline.take_counters)
        answers = call(offline.generate, PROMPTS, 12)
        for counts in call(offline.in_workers, offline.take_counters):
            assert ("npu_quant_matmul" in counts["replayed"]) == (device != "cpu")
    int8_cache = _has_int8_cache(device, name)
    assert end_to_end_error(export(name), answers, int8_cache) < MEAN_LOGPROB_ERROR
    with harness.load(driver(device), export(name), **OPTIONS) as call:
        scored = call(
            offline.generate, [a.prompt + a.tokens for a in answers], 1, prompt_logprobs=0
        )
    alone = torch.tensor([answer.prompt_logprobs[-12:] for answer in scored])
    together = torch.tensor([answer.logprobs for answer in answers])
    assert (alone - together).abs().mean() < MEAN_LOGPROB_ERROR


@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu", "sim-310p"])
def test_a_picture_through_a_quantized_tower(driver, export, device):
    folder, asked = export("qwen3-vl"), vision.prompt(5, vision.picture(130, 90, 0), 9, seed=0)
    options = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1, "video": 0}}
    with offline.engine(driver(device), folder, **OPTIONS | options) as call:
        (answer,) = call(offline.generate, [asked], 24, logit_bias={3: -100, 4: -100})
    _, model = reference(str(folder), False)
    expected = vision.reference_logprobs(f"{folder}-floats", asked, answer, model)
    error = expected[range(24), answer.tokens] - torch.tensor(answer.logprobs)
    assert error.abs().mean() < MEAN_LOGPROB_ERROR


@pytest.mark.full
def test_an_export_in_a_hub_repository(driver, export, tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "1" * 40
    shutil.copytree(export("llama-c8"), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    with offline.engine(
        driver("cpu", HF_HUB_CACHE=str(tmp_path)), "someone/tiny", **OPTIONS
    ) as call:
        answers = call(offline.generate, PROMPTS, 8)
    assert end_to_end_error(export("llama-c8"), answers, True) < MEAN_LOGPROB_ERROR


@pytest.mark.full
def test_the_indexers_rotations_are_applied(driver, export, tmp_path):
    """Equal ones leave every score as it was. Opposite ones select the wrong tokens."""
    with edited(export("deepseek-v3.2"), folder := tmp_path / "export") as found:
        found.tensors |= {n: -x for n, x in found.tensors.items() if n.endswith("q_rot")}
    with offline.engine(driver("cpu"), folder, **OPTIONS) as call:
        answers = call(offline.generate, PROMPTS[-1:], 12)
    assert end_to_end_error(folder, answers, True) > MEAN_LOGPROB_ERROR
