"""The image's install steps, run with no container. vllm-ascend's images have the same stack.

Where pip's own `torch` is a CUDA build, set TORCH_INDEX_URL as for the image.
"""

import json
import os
import re
import shutil
import sys
from importlib import metadata

import pytest

from tests.support.bytecode import borrow_bytecode
from tests.support.models import SMOLLM2
from tests.support.processes import BIN, FORKING, ROOT, overlay_on, refusal, run, succeed
from tests.support.server import serve

pytestmark = pytest.mark.full
VLLM = metadata.version("vllm")
FLAGS = "--max-model-len=128", "--max-num-batched-tokens=128", "--max-num-seqs=4"
PINS = "--constraint", ROOT / f"constraints/vllm-{VLLM}.txt"
VLLM_ASCENDS_TRANSFORMERS = "transformers==5.19.0"


def _copy_as_the_dockerfile_does(folder):
    for words in re.findall(r"^COPY (.*)", (ROOT / "deploy/Dockerfile").read_text(), re.M):
        *sources, target = words.split()
        for source in (ROOT / name for name in sources):
            if source.is_dir():
                shutil.copytree(source, folder / target, symlinks=True)
            else:
                shutil.copy(source, folder / target)


def _pip(image, *arguments):
    succeed(BIN / "uv", "pip", *arguments, "--python", image / "bin/python", cwd=image)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    context, folder = map(tmp_path_factory.mktemp, ("context", "image"))
    _copy_as_the_dockerfile_does(context)
    succeed(sys.executable, "-m", "venv", folder)
    env = {"PATH": f"{folder}/bin:{os.defpath}", "VLLM_RELEASE": VLLM, "PIP_COMPILE": "0"}
    succeed("sh", "deploy/install.sh", env=env, cwd=context)
    borrow_bytecode(folder)
    yield folder
    shutil.rmtree(folder)


def _doctor(image, env):
    result = run(image / "bin/ascend-overlay", "doctor", "--json", env=env, cwd=image)
    return {check["name"]: check for check in json.loads(result.stdout)["checks"]}


def _answers(image, env, folder):
    with serve(SMOLLM2, *FLAGS, env=env | FORKING, folder=folder, vllm=image / "bin/vllm") as up:
        assert up.complete("Once upon", max_tokens=4, temperature=1, top_p=0.9, seed=0)["text"]
        return up.chat("What is the capital of France?", max_tokens=12)


def test_it_has_an_empty_vllm_and_nothing_of_cuda(image):
    (site,) = image.glob("lib/python*/site-packages")
    found = {each.name: each.version for each in metadata.distributions(path=[str(site)])}
    assert (found["vllm"], found["torch"]) == (f"{VLLM}+empty", "2.13.0+cpu")
    assert "modelscope" in found
    assert not [name for name in found if re.search("nvidia|cuda|triton", name)]
    assert not list(site.glob("vllm/**/*.so"))


def test_doctor_takes_its_versions(image):
    checks = _doctor(image, overlay_on("sim-a2", TORCH_DEVICE_BACKEND_AUTOLOAD="0"))
    assert [check for check in checks.values() if not check["ok"]] == []
    assert checks["torch-npu"]["detail"] == "torch-npu 2.13.0."
    assert "takes sim-a2" in checks["startup"]["detail"]


def test_it_serves_on_a_simulator(image, tmp_path):
    assert "Paris" in _answers(image, overlay_on("sim-310p"), tmp_path)


def test_vllm_ascend_beside_it_is_refused_and_the_fix_works(image, tmp_path):
    _pip(
        image,
        "install",
        "--no-deps",
        "--constraint",
        ROOT / "constraints/vllm-ascend.txt",
        "vllm-ascend",
    )
    _pip(image, "install", VLLM_ASCENDS_TRANSFORMERS)
    message = refusal(run(image / "bin/vllm", "serve", SMOLLM2, env=overlay_on(), cwd=image))
    assert "vllm-ascend is active" in message
    assert message.endswith("set VLLM_PLUGINS=ascend_overlay")
    assert "Paris" in _answers(image, overlay_on(VLLM_PLUGINS="ascend_overlay"), tmp_path)


def test_the_workers_run_on_the_real_torch_npu_2_13(image):
    """Last, as those tests load torch-npu from a folder, and only where they have a CANN for it."""
    _pip(image, "uninstall", "torch-npu", "vllm-ascend")
    _pip(image, "install", *PINS, "pytest", "pytest-timeout")
    tests = "tests/real_torch_npu/test_worker.py", "-k", "every_candidate"
    assert "2 passed" in succeed(image / "bin/pytest", *tests, cwd=ROOT)
