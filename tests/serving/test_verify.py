"""`verify` on tiny models: sound cards pass, and a fault is laid to its layer."""

import json
import math
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_overlay.cli import verify as command
from ascend_overlay.cli.main import main
from ascend_overlay.simulator.chips import GRAPHS
from tests.support import verifying
from tests.support.exports import DESCRIPTION, build_at_random, build_compressed
from tests.support.models import tiny_config

FLAGS = "--skip-tokenizer-init", "--max-model-len", "512", "--cudagraph-capture-sizes", "4"


@pytest.fixture
def verify(driver, monkeypatch, tmp_path, capsys):
    """Gives the report, with what the command printed under `out` and `err`."""

    def run(device, model, *flags, fault=None, options=()):
        in_child = partial(verifying.in_driver, driver(device), driver("cpu"), fault)
        monkeypatch.setattr(command, "in_child", in_child)
        monkeypatch.setattr(command, "end_children_with_us", lambda: None)
        file = tmp_path / "report.json"
        words = (
            "--context",
            64,
            "--report",
            file,
            *options,
            "--",
            "vllm",
            "serve",
            model,
            *FLAGS,
            *flags,
        )
        capsys.readouterr()
        status = main(["verify", *map(str, words)])
        report = json.loads(file.read_text(), parse_constant=pytest.fail)
        file.unlink()
        assert status == (0 if report["ok"] else 1)
        out, err = capsys.readouterr()
        return report | {"out": out, "err": err}

    return run


def layers_off(report):
    assert report["error"] is None
    return {(each["name"], each["phase"]) for each in report["layers"] if not each["ok"]}


def assert_passes(report):
    assert (report["error"], report["findings"], report["ok"]) == (None, [], True)
    assert 0 < report["mean_error"] < 0.1
    assert report["phases"].keys() >= {"prefill", "chunked_prefill", "graphs"}
    assert report["first_layer_off"] is None


def test_a_sound_card_passes_and_what_was_left_out_is_said(verify, checkpoint):
    draft = '{"method": "ngram", "num_speculative_tokens": 2}'
    flags = "--api-key", "hunter2", "--enable-lora", "-dp", "2", "--speculative-config", draft
    report = verify("sim-a2", checkpoint("qwen3-moe"), *flags, options=["--json"])
    assert_passes(report)
    assert json.loads(report["out"]).keys() == report.keys() - {"out", "err"}
    assert (report["device"], report["host_dtype"]) == ("sim-a2", "float32")
    assert report["kernels"]["experts"] == ["npu_grouped_matmul"]
    names = {each["name"] for each in report["layers"]}
    assert {"model.layers.1.mlp.experts.router", "logits_processor"} <= names
    assert [x.split(":")[0] for x in report["left_out"]] == [
        *("Speculative decoding", "LoRA", "Data parallelism")
    ]
    assert "Comparing each layer: step 1" in report["err"]
    assert "hunter2" not in json.dumps(report)


def test_an_operator_that_no_trial_runs_is_laid_to_its_layers_alone(verify, checkpoint):
    fault = verifying.wrong_sigmoid
    report = verify("sim-310p", checkpoint("qwen2-moe"), "--enforce-eager", fault=fault)
    assert (report["warnings"], report["graphs"]) == ([], None)
    module = "shared_expert" if verifying.HAS_OWN_QWEN2_MOE else "experts._shared_experts._layer"
    shared = [f"model.layers.{n}.mlp.{module}" for n in (0, 1)]
    assert report["first_layer_off"] == shared[0]
    assert {name for name, _ in layers_off(report)} == set(shared)
    assert "does NOT give the host's answers on sim-310p" in report["out"]


def test_a_fault_only_in_decode_is_found(verify, checkpoint):
    fault = verifying.wrong_after_trials("_npu_paged_attention")
    report = verify("sim-310p", checkpoint("qwen3"), "--enforce-eager", fault=fault)
    assert report["first_layer_off"] == "model.layers.0.self_attn.attn"
    assert layers_off(report) == {(f"model.layers.{n}.self_attn.attn", "decode") for n in (0, 1)}
    assert "self_attn.attn, only in decode" in report["out"]


def test_a_fault_only_in_graphs_is_told_as_such(verify, checkpoint):
    report = verify("sim-310p", checkpoint("qwen3"), fault=verifying.wrong_after_trials(GRAPHS))
    assert (report["ok"], report["first_layer_off"], layers_off(report)) == (False, None, set())
    assert "Only replayed graphs are off" in report["out"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("device", "model", "host_dtype"),
    [
        ("sim-310p", "deepseek-v3", "float16"),
        ("sim-310p", "glm4-moe", "float32"),
        ("sim-a2", "qwen3.5-moe", "float32"),
    ],
)
def test_other_families_pass(verify, checkpoint, device, model, host_dtype):
    report = verify(device, checkpoint(model), options=["--context", 260])
    assert_passes(report)
    assert report["host_dtype"] == host_dtype


@pytest.mark.full
def test_int8_weights_and_an_int8_cache_pass(verify, export):
    assert_passes(verify("sim-a2", export("deepseek-v3")))


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "factor"), [(["-tp", "2", "-ep"], 1.5), (["-pp", "2"], math.nan)]
)
def test_one_wrong_token_on_the_second_worker_is_found(verify, checkpoint, flags, factor):
    fault = verifying.wrong_last_token(layer := "model.layers.1.self_attn.qkv_proj", factor, rank=1)
    flags = *flags, "--enforce-eager", "--kv-cache-memory-bytes=32M"  # or each worker takes 4 GiB
    report = verify("sim-a2", checkpoint("qwen3-moe"), *flags, fault=fault)
    assert (report["error"], report["first_layer_off"]) == (None, layer)


def compress(source, folder):
    """The W8A8SC form of a W8A8 export, but for streams that hold the weights as they are."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(source / "quant_model_weights.safetensors")
    stored = {name: x for name, x in tensors.items() if "_proj" not in name}
    labels = dict.fromkeys(stored, "FLOAT")
    fused = {
        "self_attn.qkv_proj": [f"self_attn.{x}_proj" for x in "qkv"],
        "mlp.gate_up_proj": ["mlp.gate_proj", "mlp.up_proj"],
    } | {name: [name] for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in "model.layers.0", "model.layers.1":
        for name, parts in fused.items():
            weight, scale, bias = (
                torch.cat([tensors[f"{layer}.{part}.{suffix}"] for part in parts])
                for suffix in ("weight", "deq_scale", "quant_bias")
            )
            rows, columns = weight.shape
            own = {x: tensors[f"{layer}.{parts[0]}.{x}"] for x in ("input_scale", "input_offset")}
            own |= {"weight": weight.flatten(), "deq_scale": scale, "quant_bias": bias}
            own["index"] = torch.zeros(8 * -(-columns // 256) * -(-rows // 128), dtype=torch.int8)
            own["info"] = torch.tensor([8, 8, columns, rows, 1])
            stored |= {f"{layer}.{name}.{suffix}": x for suffix, x in own.items()}
    (folder / DESCRIPTION).write_text(json.dumps(dict.fromkeys(stored, "W8A8SC") | labels))
    return stored


@pytest.mark.full
def test_w8a8sc_is_compared_with_its_reference(verify, tmp_path):
    config = tiny_config("qwen3", architectures=["Qwen3ForCausalLM"], dtype="float16")
    build_at_random(reference := tmp_path / "w8a8", config, "W8A8")
    tensors = compress(reference, model := tmp_path / "w8a8sc")
    tensors["model.layers.1.mlp.down_proj.weight"][:4096] = 0  # as if a tile were decoded wrongly
    save_file(tensors, model / "model-rank-0-part-0.safetensors")
    options, fault = ("--reference", reference), verifying.decode_plain_streams
    report = verify("sim-310p", model, "--enforce-eager", fault=fault, options=options)
    assert {name for name, _ in layers_off(report)} == {"model.layers.1.mlp.down_proj"}


def test_what_cannot_be_compared_is_refused(verify, checkpoint, tmp_path):
    model, compressed = checkpoint("qwen3"), build_compressed(tmp_path / "w8a8sc")
    for words, options, expected in [
        ([compressed], [], "verify --reference FOLDER"),
        ([model], ["--reference", checkpoint("qwen2-moe")], "another checkpoint of the same model"),
        ([model], ["--reference", tmp_path / "none"], "cannot be read"),
        ([model, "--runner", "pooling"], [], "has no logprobs"),
        ([model, "--load-format", "dummy"], [], "other weights"),
        ([model, "--nnodes", "2"], [], "runs on one host"),
        ([model, "--max-model-len", "16"], [], "--max-model-len above"),
        ([model, "--dtype", "bfloat16"], [], "cannot compute in bfloat16"),
        ([model, "--no-such-flag"], [], "--no-such-flag"),
    ]:
        report = verify("sim-310p", *words, options=options)
        assert expected in report["error"]
        assert (report["ok"], report["device"], report["out"]) == (False, "sim-310p", "")


def _host_dtype(free_gib):
    from ascend_overlay.errors import OverlayError
    from ascend_overlay.verify.engines import host_dtype
    from ascend_overlay.verify.worker import WorkerFacts

    try:
        return host_dtype(
            [WorkerFacts({}, [], 9 * 2**30, 9 * 2**30)] * 2, "float16", free_gib << 30
        )
    except OverlayError as error:
        return str(error)


def test_a_small_host_takes_the_cards_dtype_or_refuses(driver):
    roomy, tight, small = (driver("cpu")(_host_dtype, free) for free in (40, 30, 19))
    assert (roomy, tight) == ("float32", "float16")
    assert small.startswith("The host needs about 20.00 GiB to run this model, and has 19.00 GiB")
