"""A host where torch-npu is installed and CANN is not."""

import json
import sys
from importlib import import_module
from importlib.machinery import PathFinder

import pytest

from tests.support.agreement import assert_agrees
from tests.support.processes import command, overlay_on, python, refusal
from tests.support.real_torch_npu import without_cann


def test_import_torch_is_broken_with_the_overlay_off_and_works_with_it_on():
    stock = python("import torch", env=without_cann())
    assert stock.returncode == 1
    assert "Failed to load the backend extension: torch_npu" in stock.stderr
    patched = python("import torch; print(torch.ones(2).sum())", env=overlay_on(**without_cann()))
    assert (patched.stdout, patched.stderr) == ("tensor(2.)\n", "")


@pytest.mark.parametrize("switch", [{}, overlay_on()], ids=["off", "on"])
def test_the_listing_shows_the_patches_that_torch_npu_brings_in(switch):
    def statuses(env):
        listing = command("list-patches", "--json", env=switch | env)
        assert listing.returncode == 0, listing.stderr
        return {patch["id"]: patch["status"] for patch in json.loads(listing.stdout)["patches"]}

    assert dict(statuses(without_cann()).items() - statuses({}).items()) == {
        "torch-npu-autoload": "applies",
        "torch-npu-allocator-keys": "applies",
        "transformers-npu-check": "applies",
        "accelerate-npu-check": "applies",
    }


def _installed_and_loaded():
    import_module("transformers.models.qwen3.modeling_qwen3")  # which looks for an NPU
    return PathFinder.find_spec("torch_npu") is not None, "torch_npu._C" in sys.modules


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.full), "sim-310p"])
def test_the_host_and_the_simulator_serve(with_no_cann, checkpoint, device):
    host = with_no_cann(device)
    with host.engine(checkpoint("qwen3")):
        answers = host.generate()
    assert_agrees(checkpoint("qwen3"), answers, exact=device == "cpu")
    assert host.call(_installed_and_loaded) == (True, False)


def test_auto_is_refused_with_the_cause(checkpoint):
    code = f"from vllm import LLM; LLM({str(checkpoint('qwen3'))!r})"
    message = refusal(python(code, env=overlay_on("auto", **without_cann())))
    assert "An NPU is expected (torch-npu is installed)" in message
    assert "libhccl.so: cannot open shared object file" in message
    assert "ASCEND_OVERLAY_DEVICE" in message
