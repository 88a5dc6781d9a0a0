"""Models named on ModelScope, with the real client and a hub on loopback."""

import json
import shutil
import sys
from unittest import mock

import pytest

from tests.connectors.asking import fresh, tokens
from tests.support.deployment import POOL, Deployment, connector
from tests.support.exports import DESCRIPTION, edited, quantize_by_token
from tests.support.models import letter_tokenizer
from tests.support.modelscope_hub import CLIENT, hub
from tests.support.processes import child, command, overlay_on

FLOATS, EXPORT, DEVICE = "tiny/Qwen3-0.1B", "tiny/Qwen3-0.1B-w8a8", "sim-310p"
SIZES = "--max-model-len=512", "--max-num-seqs=4", "--max-num-batched-tokens=512"
FLAGS = *SIZES, "--kv-cache-memory-bytes=16M", "--enforce-eager"


@pytest.fixture(scope="module")
def modelscope(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    floats = shutil.copytree(checkpoint("qwen3"), folder / "floats")
    letter_tokenizer().save_pretrained(floats)
    with edited(floats, folder / "export") as found:
        quantize_by_token(found)
    with hub() as running:
        running.models = {FLOATS: floats, EXPORT: folder / "export"}
        yield running


@pytest.fixture(scope="module")
def interpreter(modelscope, tmp_path_factory):
    env = overlay_on(DEVICE, **modelscope.variables(tmp_path_factory.mktemp("cache")))
    # A spawned child takes our sys.path, whatever its PYTHONPATH says.
    with mock.patch.object(sys, "path", [str(CLIENT), *sys.path]), child(env) as call:
        yield call


@pytest.mark.parametrize(
    ("name", "has_download_dir"),
    [
        (EXPORT, False),
        pytest.param(FLOATS, False, marks=pytest.mark.full),
        pytest.param(FLOATS, True, marks=pytest.mark.full),
        pytest.param(EXPORT, True, marks=pytest.mark.full),
    ],
)
def test_a_model_serves_by_name_and_shares_a_pool_with_its_folder(
    modelscope, interpreter, tmp_path, name, has_download_dir
):
    flags = [f"--download-dir={tmp_path}/weights"] * has_download_dir
    (prompt,) = fresh(300)
    with Deployment(lambda device: interpreter, tmp_path) as deployment:
        env = deployment.master().env | {"MODELSCOPE_CACHE": str(tmp_path / "cache")}
        options = {"env": env, "base": FLAGS}
        modelscope.downloads.clear()
        named = deployment.serve(DEVICE, name, connector(POOL, "both"), *flags, **options)
        folder = modelscope.models[name]
        on_disk = deployment.serve(DEVICE, folder, connector(POOL, "both"), **options)
        expected = tokens(named.ready(), prompt)
        named.settle()
        assert (tokens(on_disk.ready(), prompt), on_disk.loaded_tokens()) == (expected, 256)
        named_text, text = (each.complete("abc", max_tokens=8) for each in (named, on_disk))
        assert named_text == text
    assert any(file.endswith(".safetensors") for file in modelscope.downloads)
    assert not modelscope.for_hugging_face


@pytest.mark.full
def test_plan_fetches_no_weights(modelscope, tmp_path):
    modelscope.downloads.clear()
    line = "--", "vllm", "serve", EXPORT, *FLAGS
    result = command("plan", "--chip=310p", "--json", *line, env=modelscope.variables(tmp_path))
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout)["cache_tokens"] > 0
    # Asked for the config, the client fetches the tokenizer's files too.
    assert {"config.json", DESCRIPTION} <= set(modelscope.downloads)
    assert all(file.endswith(".json") for file in modelscope.downloads)
    assert not modelscope.for_hugging_face
