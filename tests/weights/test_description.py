import json

import pytest

from ascend_overlay.errors import OverlayError
from ascend_overlay.weights.description import FILE_NAMES, read_description
from ascend_overlay.weights.tensor_files import find_files

LABELS = {"model.layers.0.mlp.up_proj.weight": "W8A8", "lm_head.weight": "FLOAT"}
SETTINGS = {"version": "1.0.0", "group_size": 0, "metadata": {}, "self_attn.quant_type": "INT8"}
TEXT = json.dumps(SETTINGS | LABELS, indent=2)


@pytest.mark.parametrize("name", [FILE_NAMES[0], "quant_model_description_w8a8_dynamic.json"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_however_an_editor_saved_it(tmp_path, name, encoding, newline):
    (tmp_path / name).write_text(TEXT, encoding=encoding, newline=newline)
    assert read_description(tmp_path).labels == LABELS


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "cannot be read"),
        (TEXT[:-9], "cannot be read"),
        ("[]", "holds no JSON object"),
        ("{}", "describes no tensor"),
        ('{"a.weight": "w8a8"}', "labels a.weight 'w8a8'.*Did you mean W8A8"),
        ('{"a.weight": ["W8A8"]}', "labels a.weight"),
        ('{"a.weight": "W8A16", "group_size": "64"}', "group_size '64'.*whole number"),
        ('{"a.self_attn.quant_type": "FP8_DYNAMIC"}', "'FP8_DYNAMIC', and only an int8 cache"),
    ],
)
def test_a_bad_one_is_refused_with_its_path(tmp_path, text, expected):
    (tmp_path / FILE_NAMES[0]).write_text(text)
    with pytest.raises(OverlayError, match=f"{FILE_NAMES[0]}.*{expected}"):
        read_description(tmp_path)


def test_which_of_several_is_read(tmp_path):
    for suffix in "_w8a8", "_w8a16":
        (tmp_path / f"quant_model_description{suffix}.json").write_text(TEXT)
    with pytest.raises(OverlayError, match=r"_w8a8\.json and \S+_w8a16\.json.*folder of its own"):
        read_description(tmp_path)
    for suffix in "_w8a8sc", "":
        (path := tmp_path / f"quant_model_description{suffix}.json").write_text(TEXT)
        assert read_description(tmp_path, {"a.weight": "W8A16"}).file == str(path)


def test_labels_in_the_config_are_checked_like_a_files(tmp_path):
    assert read_description(tmp_path, SETTINGS | LABELS).labels == LABELS
    with pytest.raises(OverlayError, match=r"config\.json labels a\.weight 'W4A16'"):
        read_description(tmp_path, {"a.weight": "W4A16"})


def test_a_folder_without_one(tmp_path):
    with pytest.raises(OverlayError, match="Leave out --quantization ascend"):
        read_description(tmp_path)


def test_the_index_decides_which_files_are_read(tmp_path):
    index = tmp_path / "quant_model_weights.safetensors.index.json"
    for stale in "model.safetensors", "quant_model_weights.safetensors":
        (tmp_path / stale).touch()
    index.write_text(json.dumps({"weight_map": {"a": "2", "b": "1", "c": "2"}}))
    assert find_files(tmp_path) == [tmp_path / "1", tmp_path / "2"]
    index.write_text(json.dumps({"weight_map": {"a": "../1"}}))
    with pytest.raises(OverlayError, match="must name files beside it"):
        find_files(tmp_path)
