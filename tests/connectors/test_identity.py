"""The model's identity finds the files wherever vLLM does, and names those that it misjudges."""

import json
import logging
import shutil
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from safetensors.torch import save_file
from vllm.config import LoadConfig
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader import weight_utils

from ascend_overlay.connectors.hashing import identify_model
from ascend_overlay.errors import OverlayError
from ascend_overlay.runner.modelslim.loader import ModelSlimLoader

REPOSITORY, COMMIT = "tests/tiny", "a" * 40
# vLLM 0.34.0 loads none.
LOADS_SUBFOLDERS = hasattr(weight_utils, "get_safetensors_files_in_index")


@pytest.fixture(autouse=True)
def _set_up(monkeypatch):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    monkeypatch.setitem(model_loader._LOAD_FORMAT_TO_MODEL_LOADER, "modelslim", ModelSlimLoader)


def _identity(model, **load):
    fields = {"model": str(model), "revision": None, "hf_config_path": None, "seed": 1}
    fields |= {"hf_overrides": {}, "multimodal_config": None, "hf_text_config": None}
    config = SimpleNamespace(model_config=SimpleNamespace(**fields), load_config=LoadConfig(**load))
    return identify_model(config)


def _save(folder, name="model.safetensors", value=1, indexed=False):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    save_file({"weight": torch.full([4], value)}, folder / name)
    if indexed:
        index = json.dumps({"weight_map": {"weight": name}})
        (folder / "model.safetensors.index.json").write_text(index)
    return folder


def _download(repository, cache, pattern):
    """Leaves what the hub's client does: some files, and a list of all."""
    root = cache / f"models--{REPOSITORY.replace('/', '--')}"
    for each in "refs", f"snapshots/{COMMIT}":
        (root / each).mkdir(parents=True)
    (root / "refs/main").write_text(COMMIT)
    for file in repository.glob(pattern):
        shutil.copy(file, root / "snapshots" / COMMIT)
    listing = {file.name: TreeCacheEntry(size=1, blob_id=COMMIT) for file in repository.iterdir()}
    write_tree_cache(str(root), COMMIT, listing)


@pytest.mark.parametrize("load_format", ["auto", "modelslim", "dummy"])
def test_a_download_dir_holds_only_the_weights(tmp_path, monkeypatch, load_format):
    name = "quant_model_weights" if load_format == "modelslim" else "model"
    original = _save(tmp_path / "original", f"{name}.safetensors")
    if load_format == "modelslim":
        (original / "quant_model_description.json").write_text('{"weight": "FLOAT"}')
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "default"))
    _download(original, tmp_path / "default", "*.json")
    if load_format == "dummy":
        (original / "model.safetensors").unlink()
    else:
        _download(original, tmp_path / "weights", "*.safetensors")
    found = _identity(REPOSITORY, load_format=load_format, download_dir=str(tmp_path / "weights"))
    assert found == _identity(original, load_format=load_format)


def test_shards_in_a_subfolder(tmp_path):
    flat = _identity(_save(tmp_path / "flat"))
    same, other = (_save(tmp_path / str(n), "tensors/1.safetensors", n, True) for n in (1, 2))
    if LOADS_SUBFOLDERS:
        assert _identity(same) == flat != _identity(other)
    else:
        with pytest.raises(OverlayError, match="holds none"):
            _identity(same)


@pytest.mark.parametrize(
    ("loaded", "spare", "load_format"),
    [
        ("model.safetensors", "consolidated.safetensors", "hf"),
        ("consolidated.safetensors", "model.safetensors", "auto"),  # as vLLM prefers it
        ("quant_model_weights.safetensors", "model.safetensors", "modelslim"),
        ("model-rank-0-part-0.safetensors", "model.safetensors", "sharded_state"),
        ("pytorch_model.bin", "training_args.bin", "auto"),
    ],
)
def test_a_file_that_vllm_does_not_load_is_named(tmp_path, caplog, loaded, spare, load_format):
    _save(tmp_path, loaded, indexed=load_format == "hf")
    alone = _identity(tmp_path, load_format=load_format)
    assert "identity" not in caplog.text
    assert _identity(_save(tmp_path, spare), load_format=load_format) != alone  # as in format 1
    assert f"identity includes {spare}, which" in caplog.text


def test_a_file_that_vllm_loads_and_the_identity_misses_is_named(tmp_path, caplog):
    _identity(_save(_save(tmp_path), "model.pt"), load_format="pt")
    assert "identity leaves out model.pt, which" in caplog.text
