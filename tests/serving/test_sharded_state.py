"""Worker methods that read or write the weights, which are held in the device's layout."""

import hashlib
import shutil

import pytest
import torch
from safetensors.torch import load_file

from ascend_overlay.errors import OverlayError
from tests.serving.scenarios import DEVICES, case
from tests.serving.test_families import SERVED
from tests.support import harness, offline
from tests.support.agreement import assert_agrees
from tests.support.models import random_prompts, tiny_config, tiny_model

OPTIONS = {"max_model_len": 128, "kv_cache_memory_bytes": 2**25, "enforce_eager": True}
PROMPTS = random_prompts([3, 40], seed=0)
TIED_EXPERTS = "qwen3-moe-tied"
# oneDNN's layout, and the parameters that MLA derives; NZ, transposed experts and a tied head;
# norms that hold 1 + weight.
IN_CI = {("cpu", "deepseek-v3"), ("sim-310p", TIED_EXPERTS), ("sim-310p", "qwen3.5")}
MODELS = [*SERVED, *((device, TIED_EXPERTS) for device in DEVICES)]
WAYS = {
    "alone": {},
    "tp": {"tensor_parallel_size": 2},
    "pp": {"pipeline_parallel_size": 2},
    "transformers": {"model_impl": "transformers"},
}


@pytest.mark.parametrize(
    "way",
    [
        *(case(*pair, "alone", full=pair not in IN_CI) for pair in MODELS),
        case("sim-310p", TIED_EXPERTS, "tp", full=True),
        case("cpu", "llama", "pp", full=True),
        case("sim-310p", "llama", "transformers", full=True),
    ],
)
def test_a_saved_state_gives_the_same_answers(driver, checkpoint, tmp_path, way):
    device, name, options = *way[:2], OPTIONS | WAYS[way[2]]
    source = _save_tied_experts(tmp_path / "source") if name == TIED_EXPERTS else checkpoint(name)
    saved = tmp_path / "saved"
    start = offline.engine if way[2] in ("tp", "pp") else harness.load
    shutil.copytree(source, saved, ignore=shutil.ignore_patterns("*.safetensors*"))
    with start(driver(device), source, **options) as call:
        call(offline.in_workers, _call, "save_sharded_state", str(saved), None, 2**19)
        expected = call(offline.generate, PROMPTS, 8)  # after saving, which must change nothing
        checksums = call(offline.in_workers, _call, "compute_weight_checksums")
    with start(driver(device), saved, load_format="sharded_state", **options) as call:
        found = call(offline.generate, PROMPTS, 8)
        assert call(offline.in_workers, _call, "compute_weight_checksums") == checksums
        for method, subject in _REFUSED.items():
            assert subject in call(offline.in_workers, _call, method)[0]
    assert_agrees(source, found, exact=device == "cpu")
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.tokens == theirs.tokens
        # The two engines may have batched the prompts differently.
        assert ours.logprobs == pytest.approx(
            theirs.logprobs, abs=1e-4 if device == "cpu" else 0.02
        )

    files = sorted(saved.glob("*.safetensors"))
    assert len(files) > 1
    digests = {digest for worker in checksums for digest in worker.values()}
    matrices = [x for file in files for x in load_file(file).values() if x.dim() > 1]
    assert {hashlib.sha256(x.view(torch.uint8).numpy()).hexdigest() for x in matrices} <= digests


_REFUSED = {
    "reset_weights": "Resetting weights is not supported",
    "save_tensorized_model": "Use save_sharded_state",
}


def _save_tied_experts(folder):
    model = tiny_model("qwen3-moe")
    tied = type(model)(tiny_config("qwen3-moe", tie_word_embeddings=True))
    tied.model.load_state_dict(model.model.state_dict())
    tied.bfloat16().save_pretrained(folder)
    return folder


def _call(worker, method, *args):
    """Returns the method's result, or its refusal."""
    try:
        return getattr(worker, method)(*args)
    except OverlayError as error:
        return str(error)
