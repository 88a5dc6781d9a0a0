"""Installed as a user would, in a new environment outside the checkout."""

import base64
import hashlib
import json
import shutil
import sys
from importlib import metadata

import pytest

from ascend_overlay.version_gates.records import load_record, supported_releases
from tests.support.bytecode import borrow_bytecode
from tests.support.models import SMOLLM2
from tests.support.processes import BIN, ROOT, overlay_on, succeed
from tests.support.server import serve

VLLM = metadata.version("vllm")


def _install(environment, *arguments):
    pins = "--constraint", ROOT / f"constraints/vllm-{VLLM}.txt"
    python = "--python", environment / "bin/python"
    succeed(BIN / "uv", "pip", "install", *python, *pins, *arguments, cwd=environment)


def _new_environment(folder):
    succeed(BIN / "uv", "venv", "--python", sys.executable, folder, cwd=folder)
    return folder


def _installed(environment, name):
    (site,) = environment.glob("lib/python*/site-packages")
    (found,) = metadata.distributions(name=name, path=[str(site)])
    return found


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The work tree as a wheel, by way of its sdist, and as a git URL."""
    repository = tmp_path_factory.mktemp("repository")
    listing = succeed("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).exists(), listing.splitlines()):
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, repository / name, follow_symlinks=False)
    author = "-c", "user.name=test", "-c", "user.email=test@example.com"
    for words in ["init"], ["add", "."], [*author, "commit", "--message=test"]:
        succeed("git", *words, cwd=repository)
    succeed(BIN / "uv", "build", "--python", sys.executable, cwd=repository)
    (wheel,) = repository.glob("dist/*.whl")
    return {"wheel": wheel, "git": f"ascend-overlay @ git+{repository.as_uri()}"}


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = _new_environment(tmp_path_factory.mktemp("environment"))
    _install(folder, f"vllm=={VLLM}")
    borrow_bytecode(folder)
    yield folder
    shutil.rmtree(folder)  # gigabytes, where uv cannot link


@pytest.mark.parametrize(
    ("source", "device"),
    [("wheel", "cpu"), pytest.param("git", "sim-310p", marks=pytest.mark.full)],
)
def test_it_serves_and_leaves_vllm_as_it_was(sources, environment, tmp_path, source, device):
    _install(environment, "--reinstall-package", "ascend-overlay", sources[source])
    flags = "--max-model-len=128", "--max-num-batched-tokens=128", "--max-num-seqs=4"
    env = overlay_on(device)
    with serve(SMOLLM2, *flags, env=env, folder=tmp_path, vllm=environment / "bin/vllm") as server:
        assert "Paris" in server.chat("What is the capital of France?")

    names = {file.parts[0] for file in _installed(environment, "ascend-overlay").files}
    assert {name for name in names if name != ".." and not name.endswith(".dist-info")} == {
        "ascend_overlay",
        "ascend_overlay.pth",
    }
    recorded = [file for file in _installed(environment, "vllm").files if file.hash]
    assert len(recorded) > 1000
    for file in recorded:
        digest = hashlib.new(file.hash.mode, file.read_binary()).digest()
        assert base64.urlsafe_b64encode(digest).decode().rstrip("=") == file.hash.value, file


def test_list_patches_works_with_no_vllm_installed(sources, tmp_path):
    _install(_new_environment(tmp_path), sources["wheel"])
    listing = tmp_path / "bin/ascend-overlay", "list-patches"
    options = {"cwd": tmp_path, "env": overlay_on()}
    assert "vLLM is not installed. To serve, run `pip install vllm==" in succeed(
        *listing, **options
    )
    as_json = json.loads(succeed(*listing, "--json", **options))
    assert as_json["vllm"] is None
    assert {patch["status"] for patch in as_json["patches"]} == {"no-vllm"}


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
@pytest.mark.parametrize("release", supported_releases())
def test_vllm_resolves_with_the_npu_extra(sources, tmp_path, release, machine):
    (tmp_path / "wanted.in").write_text(f"vllm=={release}\n{sources['wheel']}[npu]\n")
    target = "--python-platform", f"{machine}-manylinux_2_34", "--python", sys.executable
    pins = succeed(BIN / "uv", "pip", "compile", "wanted.in", *target, cwd=tmp_path).split()
    record = load_record(release)
    assert f"torch=={record.torch}" in pins
    assert any(pin.startswith(f"torch-npu=={record.torch_npu}") for pin in pins)
