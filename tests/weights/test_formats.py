"""Each reader against the format's plain arithmetic, with no model."""

import json
import re

import pytest
import torch
from compressed_tensors.utils.match import match_targets

from ascend_overlay.connectors.hashing import identify_folder
from ascend_overlay.devices.shapes import Scheme
from ascend_overlay.errors import OverlayError
from ascend_overlay.weights import methods
from ascend_overlay.weights.description import read_description
from ascend_overlay.weights.quant_weight import Shard, Source, as_floats, read_weight
from ascend_overlay.weights.tensor_files import TensorFiles, find_files
from tests.support import formats
from tests.support.format_reference import Checkpoint
from tests.support.models import tiny_model
from tests.support.modelslim import save_for_the_tool
from tests.support.quantizers import run_quantizer

RECIPES = [name for name in formats.RECIPES if name != "mxfp4"]
MLP = "model.layers.0.mlp"


def _open(folder):
    settings = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    files = TensorFiles(find_files(folder))
    if reader := methods.read_settings(settings):
        return files, methods.describe(reader, files, "config.json")
    return files, read_description(folder)


def _read(files, description, layers, rows, columns):
    form = description.format_of(description.shared_label(layers))
    return read_weight(files, form, [Source(layer, [rows]) for layer in layers], columns)


def _assert_reads_like_the_reference(folder):
    (files, description), reference = _open(folder), Checkpoint(folder)
    assert len(reference.quantized) >= 14
    for layer in reference.quantized:
        expected = reference.tensors[name := f"{layer}.weight"]
        if name in description.widened:
            torch.testing.assert_close(description.widened[name].read(files, name), expected)
            continue
        size = description.format_of(description.label_of(layer)).size(files, layer)
        assert size == expected.shape
        whole = [Shard(count, 0, count) for count in size]
        torch.testing.assert_close(as_floats(*_read(files, description, [layer], *whole)), expected)
        if ".experts." not in layer:  # the last of 4 ranks, and a part that starts within a group
            rows, columns = Shard.of(size[0], size[0] // 4, 3, 4), Shard(size[1], 16, 96)
            found = as_floats(*_read(files, description, [layer], rows, columns))
            torch.testing.assert_close(found, rows.cut(columns.cut(expected, 1)))
    unread = [name for name in files.left if name.rpartition(".")[0] in reference.quantized]
    assert all(name.endswith(".bias") for name in unread), unread
    return reference


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_matrix_whole_and_in_parts(quantized, recipe):
    _assert_reads_like_the_reference(quantized(recipe))


def test_mxfp4_as_transformers_widens_it(tmp_path):
    (source := tmp_path / "floats").mkdir()
    (source / "config.json").write_text("{}")
    with formats.rewritten(source, folder := tmp_path / "mxfp4") as found:
        found.tensors[name := "experts.down_proj"] = floats = torch.randn(3, 96, 40) / 9
        formats.mxfp4(found)
    files, description = _open(folder)
    widened = description.widened[name].read(files, name)
    assert torch.equal(widened, Checkpoint(folder).tensors[name])
    assert (widened - floats).norm() < 0.15 * floats.norm()
    assert description.widened[name].count(files, name) == floats.numel()
    assert not files.left


@pytest.mark.parametrize(
    ("recipe", "start", "size", "scheme", "groups"),
    [
        ("awq", 128, 128, Scheme.W4A16, 2),
        ("awq", 96, 96, Scheme.W4A16, 3),  # runs of 32 and 64
        ("awq", 80, 16, Scheme.W4A16, 1),
        ("awq", 48, 48, Scheme.FLOAT, None),  # runs of 16 and 32
        ("gptq-int8", 0, 128, Scheme.W8A16_BY_GROUP, 1),
        ("gptq-ordered", 0, 256, Scheme.W4A16, 8),
        ("gptq-ordered", 0, 128, Scheme.FLOAT, None),
    ],
)
def test_which_parts_stay_quantized(quantized, recipe, start, size, scheme, groups):
    layers, rows = [f"{MLP}.gate_proj", f"{MLP}.up_proj"], Shard(256, 0, 256)
    found, matrix = _read(*_open(quantized(recipe)), layers, rows, Shard(256, start, size))
    assert found is scheme
    assert not groups or matrix.scale.shape == (512, groups)


def test_fused_layers_that_order_their_inputs_differently(quantized, tmp_path):
    with formats.rewritten(quantized("gptq-ordered"), folder := tmp_path / "edited") as found:
        found.tensors[f"{MLP}.up_proj.g_idx"] = found.tensors[f"{MLP}.up_proj.g_idx"].roll(1)
    layers, whole = [f"{MLP}.gate_proj", f"{MLP}.up_proj"], Shard(256, 0, 256)
    expected = torch.cat([Checkpoint(folder).tensors[f"{layer}.weight"] for layer in layers])
    torch.testing.assert_close(as_floats(*_read(*_open(folder), layers, whole, whole)), expected)


def test_a_zero_point_of_0_in_the_first_version_of_gptq(tmp_path):
    (source := tmp_path / "floats").mkdir()
    (source / "config.json").write_text("{}")
    weight = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
    weight[::3] = weight[::3].abs()
    with formats.rewritten(source, folder := tmp_path / "gptq") as found:
        found.tensors["a.weight"] = weight
        formats.gptq(found)
    whole = Shard(32, 0, 32)
    assert (as_floats(*_read(*_open(folder), ["a"], whole, whole)) - weight).abs().max() < 0.25


@pytest.mark.parametrize("stored_as", ["gptq", "gptq_v2"])
def test_symmetric_gptq_shows_a_wrong_checkpoint_format(quantized, tmp_path, stored_as):
    with formats.rewritten(quantized("gptq-int8"), folder := tmp_path / "edited") as found:
        found.config["quantization_config"]["sym"] = True
        zeros = found.tensors[f"{MLP}.up_proj.qzeros"].view(torch.uint8)
        zeros.fill_(127 if stored_as == "gptq" else 128)
    whole = Shard(256, 0, 256)
    if stored_as == "gptq_v2":
        with pytest.raises(OverlayError, match=r"qzeros is off the middle.*checkpoint_format"):
            _read(*_open(folder), [f"{MLP}.up_proj"], whole, whole)
        return
    found = _read(*_open(folder), [f"{MLP}.up_proj"], whole, whole)
    assert found[0] is Scheme.WEIGHT_ONLY
    expected = Checkpoint(folder).tensors[f"{MLP}.up_proj.weight"]
    torch.testing.assert_close(as_floats(*found), expected)


def test_a_layer_that_two_patterns_match_gets_the_packages_choice(quantized):
    targets = {"first": "re:model.*mlp", "second": "re:.*up_proj", "rest": "Linear"}
    groups = {name: {"targets": [target], "weights": {}} for name, target in targets.items()}
    settings = {"quant_method": "compressed-tensors", "config_groups": groups}
    files = TensorFiles(find_files(quantized("compressed-w8a8")))
    labels = methods.read_settings(settings).label(files)
    assert set(labels.values()) == set(targets)
    for name, label in labels.items():
        matches = match_targets(name[: -len(".weight")], torch.nn.Linear(1, 1), targets.values())
        assert targets[label] == matches[0]


def test_the_pools_keys_tell_formats_apart(quantized, tmp_path):
    # With the same tensors, this setting alone changes every weight.
    with formats.rewritten(quantized("gptq"), second := tmp_path / "second") as found:
        found.config["quantization_config"]["checkpoint_format"] = "gptq_v2"
    with formats.rewritten(quantized("gptq"), copy := tmp_path / "copy"):
        pass
    folders = [*map(quantized, [None, *RECIPES]), second]
    digests = [identify_folder(folder, {}, folder) for folder in folders]
    assert len(set(digests)) == len(folders)
    assert identify_folder(copy, {}, copy) == digests[1 + RECIPES.index("gptq")]


AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = AWQ | {"quant_method": "gptq"}


def _compressed(weights, inputs=None, targets=("Linear",), **others):
    group = {"targets": list(targets), "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"g": group}} | others


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"quant_method": "gtpq"}, r"Quantization \(gtpq\) is not supported. Did you mean gptq"),
        ({"quant_method": "awq"}, "missing required field `bits`"),
        (AWQ | {"version": "gemv"}, "'gemv' - at `version`.*GEMM"),
        (AWQ | {"zero_point": False}, "at `zero_point`"),
        (AWQ | {"group_size": "128"}, "Expected `int`, got `str` - at `group_size`"),
        (GPTQ | {"bits": 3}, "3 - at `bits`.*4 or 8 bits"),
        (GPTQ | {"checkpoint_format": "marlin"}, "'marlin' - at `checkpoint_format`"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "`dynamic`.*in every layer"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "at `weight_block_size`"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "'e5m2'.*E4M3"),
        (_compressed({}, format="nvfp4-pack-quantized"), "'nvfp4-pack-quantized' - at `format`"),
        (_compressed({"num_bits": 4, "type": "float"}), "g has 4-bit floats"),
        (_compressed({"strategy": "group"}), "no group_size"),
        (_compressed({}, {"num_bits": 4}), "input_activations.num_bits"),
        (_compressed({"symmetric": False}, {}), "asymmetric weights"),
        (_compressed({}, {"dynamic": True, "strategy": "tensor"}), "not by token"),
        (_compressed({}, targets=["re:("]), r"re:\(, which is no regular expression"),
        (_compressed({}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (_compressed({}, transform_config={"config_groups": {"u": {}}}), "transform_config"),
    ],
)
def test_settings_that_cannot_be_served(settings, expected):
    with pytest.raises(OverlayError, match=expected):
        methods.read_settings(settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_method": "AWQ", "w_bit": 4, "q_group_size": 128, "version": "GEMM"},
        GPTQ | {"dynamic": {"-:.*attn.*": {}}, "checkpoint_format": None, "group_size": -1},
        _compressed({"actorder": "group", "group_size": 128}, sparsity_config={}),
    ],
)
def test_settings_as_other_releases_of_the_tools_wrote_them(settings):
    assert methods.read_settings(settings).formats


@pytest.mark.full
@pytest.mark.parametrize("tool", ["llmcompressor", "autoround", "autoawq", "calibrator"])
def test_what_the_real_tools_write(tmp_path, tool):
    save_for_the_tool(tiny_model("llama-mild").half(), source := tmp_path / "floats")
    (folder := tmp_path / "written").mkdir()
    run_quantizer(tool, source, folder)
    floats, written = Checkpoint(source).tensors, list(folder.glob("*/config.json"))
    assert written
    for config in written:
        reference = _assert_reads_like_the_reference(config.parent)
        # AWQ rescales the others. With int4, a zero point that is off by one gives 0.35 or more.
        for name in filter(re.compile(r".*o_proj\.weight").match, floats):
            assert (reference.tensors[name] - floats[name]).norm() < 0.2 * floats[name].norm()
