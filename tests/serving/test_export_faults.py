"""A damaged or unusual export either loads whole, or is refused with its fault named."""

import json
import re
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from ascend_overlay.errors import OverlayError
from tests.support import offline
from tests.support.exports import DESCRIPTION, build_compressed, edited, put
from tests.support.models import random_prompts
from tests.support.quantized_agreement import MEAN_LOGPROB_ERROR, end_to_end_error

OPTIONS = {"max_model_len": 128, "kv_cache_memory_bytes": 2**22}
LAYER = "model.layers.1"
FILE = r"quant_model_weights\.safetensors"


@pytest.fixture(scope="module")
def in_worker(driver, checkpoint):
    # A mixture of experts, as only then does vLLM make the process group that one needs.
    with offline.engine(driver("cpu"), checkpoint("qwen3-moe"), **OPTIONS) as call:
        yield partial(call, offline.in_worker)


@pytest.fixture(scope="module")
def load(in_worker):
    """Loads another model inside one worker, which saves starting an engine for each."""
    return lambda folder: in_worker(_load, str(folder))


def _model_in(folder):
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    config = EngineArgs(folder, skip_tokenizer_init=True, **OPTIONS).create_engine_config()
    with set_current_vllm_config(config):
        return config, get_model(vllm_config=config)


def _load(worker, folder):
    try:
        config, _ = _model_in(folder)
    except OverlayError as error:
        return str(error)
    return f"loaded as {config.load_config.load_format}"


def test_an_ordinary_checkpoint_is_left_to_vllm(load, checkpoint):
    assert load(checkpoint("qwen3")) == "loaded as auto"


def _kinds(folder, tmp_path):
    """One tensor of each kind, from the last layer that has it."""
    with edited(folder, tmp_path / "whole") as found:
        return {re.sub(r"\.\d+\.", ".N.", name): name for name in sorted(found.tensors)}.values()


# The format stores these without any scheme reading them, or a model may lack them.
_UNREAD = ("weight_offset", "scale_bias", "fa_q.scale", "fa_q.offset", "fa_v.scale", "fa_v.offset")


def _is_unread(found, name):
    label = found.labels.get(name.rpartition(".")[0] + ".weight")
    by_label = {
        "W8A8": ("bias",),
        "W8A8_MIX": ("input_scale", "input_offset", "deq_scale", "quant_bias"),
    }
    is_tied = name == "lm_head.weight" and found.config["tie_word_embeddings"]
    return is_tied or name.endswith(_UNREAD) or name.rpartition(".")[2] in by_label.get(label, ())


@pytest.mark.parametrize(
    "name",
    [
        "qwen2-biases",
        *(
            pytest.param(name, marks=pytest.mark.full)
            for name in ("llama-c8", "qwen3-mixed", "qwen3-moe", "deepseek-v3.2", "qwen3.5")
        ),
    ],
)
def test_every_kind_of_tensor_missing_or_misshapen(load, export, tmp_path, name):
    changes = {
        "gone": None,
        "short": lambda x: x[:-1],
        "long": lambda x: torch.cat((x, x[:1])),
    }
    unnoticed = []
    for tensor in _kinds(export(name), tmp_path):
        for fault, change in changes.items():
            with edited(
                export(name), folder := tmp_path / f"{tensor}-{fault}".replace(".", "_")
            ) as found:
                is_unread = _is_unread(found, tensor)
                if change:
                    found.tensors[tensor] = change(found.tensors[tensor])
                else:  # from the description too, so that only the model can miss it
                    del found.tensors[tensor], found.labels[tensor]
            if not is_unread:
                outcome, leaf = load(folder), ".".join(tensor.split(".")[-2:])
                if leaf not in outcome or str(folder) not in outcome:
                    unnoticed.append((tensor, fault, outcome))
    assert not unnoticed, "\n".join(map(str, unnoticed))


def _misspell(found):
    put(found, f"{LAYER}.mlp.up_prj.weight", "FLOAT", torch.zeros(2, 2))


def _keep_k_in_floats(found):
    found.labels[f"{LAYER}.self_attn.k_proj.weight"] = "FLOAT"


def _change(suffix, change):
    def edit(found):
        found.tensors[f"{LAYER}.{suffix}"] = change(found.tensors[f"{LAYER}.{suffix}"])

    return edit


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (
            _misspell,
            rf"{FILE}: \S+up_prj.weight is no tensor.*Did you mean \S+1.mlp.up_proj.weight",
        ),
        (
            lambda found: found.tensors.pop(f"{LAYER}.mlp.up_proj.deq_scale"),
            rf"{FILE} lacks \S+1.mlp.up_proj.deq_scale. It has \S+deq_scale",
        ),
        (
            _keep_k_in_floats,
            r"description.json: \S+q_proj.weight is W8A8, \S+k_proj.weight is FLOAT",
        ),
        (
            lambda found: put(found, "model.norm.module.weight", "W8A8", torch.zeros(128)),
            r"model.norm.module.weight differs from model.norm.weight",
        ),
        (
            lambda found: put(found, "model.norm.module.bias", "W8A8", torch.ones(128)),
            rf"{FILE} lacks model.norm.bias",
        ),
        (_change("self_attn.k_proj.input_scale", lambda x: 2 * x), "k_proj.input_scale differs"),
        (
            _change("mlp.up_proj.weight", torch.Tensor.half),
            "is torch.float16, and must be torch.int8",
        ),
        (_change("mlp.down_proj.input_scale", torch.zeros_like), "must be above 0"),
        (_change("self_attn.v_proj.kv_cache_scale", torch.zeros_like), "kv_cache_scale holds"),
        (
            _change("input_layernorm.weight", lambda x: x * torch.nan),
            "input_layernorm.weight holds NaN",
        ),
        (
            lambda found: found.labels.update({f"{LAYER}.mlp.up_proj.weight": "W8A8_MXFP8"}),
            r"labels \S+up_proj.weight 'W8A8_MXFP8', which is not supported. Did you mean W8A8_MIX",
        ),
        *(
            (
                lambda found, m=method: found.config.update(
                    quantization_config={"quant_method": m}
                ),
                rf"Quantization \({method}\) is not supported",
            )
            for method in ("bitsandbytes", "modelopt")
        ),
    ],
    ids=lambda value: "" if callable(value) else re.sub(r"\W+", "-", value)[-30:],
)
def test_a_fault_is_named(load, export, tmp_path, edit, expected):
    with edited(export("llama-c8"), tmp_path / "export") as found:
        edit(found)
    assert re.search(expected, load(tmp_path / "export"))


def _suffix_the_description(folder):
    (folder / DESCRIPTION).rename(folder / "quant_model_description_w8a8.json")
    (folder / "quant_model_weights.safetensors").rename(
        folder / "quant_model_weight_w8a8.safetensors"
    )


def _move_labels_to_the_config(folder, **settings):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = json.loads((folder / DESCRIPTION).read_text()) | settings
    (folder / "config.json").write_text(json.dumps(config))
    (folder / DESCRIPTION).unlink()


def _copy_norms_under_module(found):
    for name in [name for name in found.tensors if re.search(r"norm\.(weight|bias)$", name)]:
        put(found, ".module.".join(name.rsplit(".", 1)), "W8A8", found.tensors[name].clone())


@pytest.mark.parametrize(
    "rearrange",
    [
        _suffix_the_description,
        _move_labels_to_the_config,
        partial(_move_labels_to_the_config, quant_method="ascend"),
    ],
    ids=["suffixed", "in-config", "in-config-named"],
)
def test_labels_are_found_wherever_older_tools_put_them(load, export, tmp_path, rearrange):
    with edited(export("qwen2-biases"), folder := tmp_path / "export"):
        pass
    rearrange(folder)
    assert load(folder) == "loaded as modelslim"


def test_an_export_that_only_one_revision_holds(in_worker, export, tmp_path):
    repository, commit = tmp_path / "models--someone--tiny", "1" * 40
    with edited(export("llama-c8"), repository / "snapshots" / commit) as found:
        found.config["quantization_config"] = {"w_bit": 8}
    (repository / "refs").mkdir()
    (repository / "refs" / "int8").write_text(commit)
    assert in_worker(_quantization_of, str(tmp_path), "someone/tiny", "int8") == "ascend"


def _quantization_of(worker, cache, name, revision):
    from vllm.config import ModelConfig

    # Not through EngineArgs, which offline puts the snapshot's path in the name's place.
    with mock.patch("huggingface_hub.constants.HF_HUB_CACHE", cache):
        return ModelConfig(name, revision=revision, skip_tokenizer_init=True).quantization


def test_a_compressed_exports_biases_are_applied(in_worker, tmp_path):
    file = build_compressed(tmp_path) / "model-rank-0-part-0.safetensors"
    tensors, labels = load_file(file), json.loads((tmp_path / DESCRIPTION).read_text())
    in_floats = f"{LAYER}.mlp.down_proj"  # as recipes leave the layers that quantize badly
    for name in [name for name in tensors if name.startswith(in_floats)]:
        del tensors[name], labels[name]
    added = {f"{in_floats}.weight": torch.ones(128, 256).half()}
    layers = [name.removesuffix(".weight") for name in tensors if name.endswith("norm.weight")]
    biases = {name: float(number) for number, name in enumerate([*layers, in_floats], 1)}
    for name, value in biases.items():
        added[f"{name}.bias"] = torch.full((128,), value).half()
    added["model.norm.module.bias"] = added["model.norm.bias"].clone()
    save_file(tensors | added, file)
    (tmp_path / DESCRIPTION).write_text(json.dumps(labels | dict.fromkeys(added, "FLOAT")))
    found = in_worker(_outputs_for_zeros, str(tmp_path), list(biases))
    assert found == {name: [value] for name, value in biases.items()}


def _outputs_for_zeros(worker, folder, names):
    from ascend_overlay.devices.selection import current_device

    # No simulated card decodes the compressed layers either, and none of them is called here.
    decoding = {"decodes_compressed_weights": True, "compressed_linear": lambda *_: None}
    with mock.patch.multiple(current_device(), **decoding):
        _, model = _model_in(folder)
    outputs = {}
    for name in names:
        layer = model.get_submodule(name)
        out = layer(torch.zeros(1, layer.weight.shape[-1]))
        outputs[name] = (out[0] if isinstance(out, tuple) else out).unique().tolist()
    return outputs


def test_a_truncated_file_stops_start_up(driver, export, tmp_path):
    with edited(export("llama-c8"), tmp_path / "export"):
        pass
    file = tmp_path / "export" / "quant_model_weights.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(OverlayError, match=f"{FILE} is missing, unreadable or cut short"):
        driver("sim-310p")(offline.start, str(file.parent), **OPTIONS)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.full)])
def test_sparse_labels_new_biases_old_settings_and_a_draft_layer(driver, export, tmp_path, ranks):
    folder, generator = tmp_path / "export", torch.Generator().manual_seed(0)
    with edited(export("qwen2-biases"), folder) as found:
        found.labels.update({n: "W8A8S" for n, label in found.labels.items() if label == "W8A8"})
        for norm in "0.input_layernorm", "1.input_layernorm", "1.post_attention_layernorm":
            bias = torch.randn(found.config["hidden_size"], generator=generator) / 2
            put(found, f"model.layers.{norm}.bias", "FLOAT", bias)
        for layer in "self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj":
            rows = len(found.tensors[f"{LAYER}.{layer}.weight"])
            put(found, f"{LAYER}.{layer}.bias", "FLOAT", torch.randn(rows, generator=generator) / 2)
        scale = found.tensors.pop(f"{LAYER}.self_attn.o_proj.weight_scale")
        for suffix in "scale", "offset":
            del found.labels[f"{LAYER}.self_attn.o_proj.weight_{suffix}"]
        del found.tensors[f"{LAYER}.self_attn.o_proj.weight_offset"]
        in_floats = found.tensors[f"{LAYER}.self_attn.o_proj.weight"] * scale
        put(found, f"{LAYER}.self_attn.o_proj.weight", "FLOAT", in_floats)
        found.config["quantization_config"] = {"w_bit": 8}
        found.config["num_nextn_predict_layers"] = 1
        put(found, "model.layers.2.eh_proj.weight", "FLOAT", torch.ones(2, 2))
    with edited(folder, older := tmp_path / "older") as found:
        _copy_norms_under_module(found)
    _move_labels_to_the_config(older)
    with offline.engine(driver("sim-a2"), older, tensor_parallel_size=ranks, **OPTIONS) as call:
        answers = call(offline.generate, random_prompts([3, 40, 100], seed=0), 12)
    assert end_to_end_error(folder, answers, False) < MEAN_LOGPROB_ERROR


@pytest.mark.parametrize(
    ("device", "ranks", "expected"),
    [
        ("sim-a2", 1, "is W8A8SC, which only a 310P can decode"),
        ("sim-310p", 2, "compressed for --tensor-parallel-size 1, and cannot be divided in 2"),
    ],
)
def test_where_a_compressed_export_is_refused(driver, tmp_path, device, ranks, expected):
    folder = build_compressed(tmp_path)
    with pytest.raises(OverlayError, match=expected):
        driver(device)(offline.start, str(folder), tensor_parallel_size=ranks, **OPTIONS)
