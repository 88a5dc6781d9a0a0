"""Patches that another package declares."""

import json
import socket
import sys

import pytest

from tests.overlay.conftest import RELEASE
from tests.overlay.test_check import affected, check
from tests.overlay.test_probes import probe
from tests.support.processes import (
    BIN,
    ROOT,
    command,
    last_line,
    overlay_on,
    python,
    refusal,
    succeed,
)

DECLARATION = """
import os, time
from ascend_overlay.api import *
PATCH = Patch(
    id={id!r}, family="ours", kind=Kind.WRAP, versions={versions!r}, reason="A reason.",
    remove_when="A condition.", upstream=Upstream(UpstreamState.NOT_REPORTED, "A detail."),
    targets={{{target!r}: lambda original: lambda *args: original(*args)}}, probe=lambda: {probe},
)
"""


def declaration(id, target=None, versions=">=0.34", probe="Evidence(True, 'seen')"):
    return DECLARATION.format(id=id, target=target or f"{id}:f", versions=versions, probe=probe)


def write_package(site, name, **modules):
    """As an installer would leave it. Each module is named by an entry point."""
    information = site / f"{name}-1.dist-info"
    for folder in information, site / name:
        folder.mkdir()
    (information / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
    entries = "".join(f"{module} = {name}.{module}:PATCH\n" for module in modules)
    (information / "entry_points.txt").write_text(f"[ascend_overlay.patches]\n{entries}")
    for module, code in ({"__init__": ""} | modules).items():
        (site / name / f"{module}.py").write_text(code)
    return {"PYTHONPATH": site}


@pytest.fixture
def example(tmp_path):
    site = tmp_path / "example"
    options = "--no-deps", "--python", sys.executable, "--target", site
    succeed(BIN / "uv", "pip", "install", *options, ROOT / "examples/site-patches")
    return {"PYTHONPATH": site}


def test_the_example_is_listed_applied_and_probed(example):
    last = json.loads(command("list-patches", "--json", env=example).stdout)["patches"][-1]
    assert (last["id"], last["package"], last["status"]) == (
        "host-in-ids",
        "site-patches",
        "applies",
    )
    assert "From site-patches: host-in-ids." in command("list-patches", env=example).stdout
    code = "from vllm.utils import random_uuid; print(random_uuid())"
    assert last_line(code, env=example | overlay_on()).startswith(f"{socket.gethostname()}-")
    assert probe("host-in-ids", env=example)["host-in-ids"]["needed"] is True


def test_the_example_is_gated_and_checked_by_its_own_record(example, vllm_copy):
    vllm_copy.set_version("0.99.0")
    unlisted = {"PYTHONPATH": f"{example['PYTHONPATH']}:{vllm_copy.path}"}
    assert "host-in-ids (of site-patches)" in refusal(command("list-patches", env=unlisted))
    assert affected(check("--offline", env=example)) == {"host-in-ids": "unrecorded"}

    assert "These do: ascend-overlay, site-patches" in refusal(
        command("gate", RELEASE, "--package", "site", env=example)
    )
    assert command("gate", RELEASE, "--package", "site_patches", env=example).returncode == 0
    record = example["PYTHONPATH"] / f"site_patches/gate_records/{RELEASE}.json"
    assert list(json.loads(record.read_text())["symbols"]) == ["vllm.utils:random_uuid"]
    assert command("list-patches", env=unlisted).returncode == 0

    vllm_copy.set_version(f"{RELEASE.rpartition('.')[0]}.99")  # which needs no later patch
    vllm_copy.edit("utils/__init__.py", ":016x}", ":032x}")
    report = check("--vllm", vllm_copy.path, "--against", RELEASE, "--offline", env=example)
    assert affected(report) == {"host-in-ids": "body"}


@pytest.mark.serving
def test_a_package_and_its_records_from_the_first_release_still_work(vllm_copy):
    site = ROOT / "tests/overlay/released_site"
    report = check("--offline", env={"PYTHONPATH": site})
    assert (report["findings"], report["patches"][-1]) == (
        [],
        {"id": "around-loading", "verdict": "unchanged"},
    )
    vllm_copy.set_version("0.99.0")  # which only the records can admit
    listing = command("list-patches", "--json", env={"PYTHONPATH": f"{site}:{vllm_copy.path}"})
    assert json.loads(listing.stdout)["patches"][-1]["status"] == "applies"


def test_two_owners_of_one_target_are_refused_by_name(tmp_path):
    rival = declaration("rival", "vllm.v1.worker.utils:allocate_kv_cache")
    env = write_package(tmp_path, "ours", rival=rival.replace("Kind.WRAP", "Kind.REPLACE"))
    started = python("import vllm", env=env | overlay_on())
    for result in started, command("list-patches", env=env), command("check", env=env):
        assert "split-kv-allocation and rival (of ours) both change" in refusal(result)


def test_a_site_wraps_a_target_that_the_overlay_replaces(tmp_path):
    outer = declaration("outer", "vllm.triton_utils.importing:HAS_TRITON").replace(
        "lambda *args: original(*args)", "() if original is False else 'not ours'"
    )
    env = write_package(tmp_path, "ours", outer=outer) | overlay_on(CUDA_VISIBLE_DEVICES="")
    code = "from vllm.triton_utils import HAS_TRITON; print(HAS_TRITON)"
    assert last_line(code, env=env) == "()"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("1 / 0", "ours declares the patch one = ours.one:PATCH, which does not load (ZeroDiv"),
        ("PATCH = []", "is a list, not an ascend_overlay.api.Patch"),
        (declaration("Bad"), "not lower-case words"),
        (declaration("host-ops", "a:f"), "ascend-overlay and ours both declare a patch host-ops"),
        pytest.param(
            declaration("one") + "import torch",
            "imports torch outside its functions",
            marks=pytest.mark.full,
        ),
    ],
    ids=["raises", "no-patch", "bad-id", "taken-id", "imports-torch"],
)
def test_a_faulty_package_is_named(tmp_path, code, expected):
    env = write_package(tmp_path, "ours", one=code)
    assert expected in refusal(command("list-patches", env=env))


def test_a_probe_that_fails_is_an_error_and_the_rest_still_run(tmp_path):
    probes = {
        "raises": "1 / 0",
        "aborts": "os.abort()",
        "hangs": "time.sleep(600)",
        "vague": "True",
        "sound": "print('noise') or Evidence(True, 'seen')",
    }
    modules = {name: declaration(name, probe=code) for name, code in probes.items()}
    answers = probe(*probes, "--timeout=4", env=write_package(tmp_path, "ours", **modules))
    assert [answer["needed"] for answer in answers.values()] == [None] * 4 + [True]
    signs = "ZeroDivisionError", "SIGABRT", "no answer in 4 s", "not Evidence", "seen"
    for answer, sign in zip(answers.values(), signs, strict=True):
        assert sign in answer["evidence"]


def test_a_patch_that_no_supported_release_needs_fails_with_the_file_to_delete(tmp_path):
    cured = declaration("cured", versions=f"=={RELEASE}", probe="Evidence(False, 'gone')")
    env = write_package(tmp_path, "ours", cured=cured, stale=declaration("stale", versions="<0.30"))
    result = command("probe", "cured", "stale", env=env)
    assert result.returncode == 1
    for name in "cured", "stale":
        assert f"No supported release needs it: delete {tmp_path}/ours/{name}.py" in result.stdout
