"""VLLM_USE_MODELSCOPE where the package is missing, as it is from the tests' environment."""

import json

import pytest

from ascend_overlay.checks.overlay import check_hub
from ascend_overlay.checks.result import Status
from tests.support.processes import BIN, command, overlay_on, refusal, run

SET = {"VLLM_USE_MODELSCOPE": " True"}
FIX = 'pip install ".[modelscope]"'


def test_serve_stops_with_the_fix():
    assert FIX in refusal(run(BIN / "vllm", "serve", "no/such-model", env=overlay_on(**SET)))


def test_doctor_shows_it_once():
    checks = json.loads(command("doctor", "--json", env=SET).stdout)["checks"]
    (failure,) = (check for check in checks if not check["ok"])
    assert failure["name"] == "modelscope"
    assert FIX in failure["fix"]


def test_the_package_mends_it(write, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "1")
    assert not check_hub().ok
    write("modelscope/__init__.py")
    monkeypatch.syspath_prepend(tmp_path)
    assert check_hub().status is Status.OK


@pytest.mark.full
def test_plan_has_it_as_a_blocker(tmp_path):
    result = command("plan", "--chip=a2", "--json", "--", "vllm", "serve", tmp_path, env=SET)
    blockers = {each["what"]: each for each in json.loads(result.stdout)["blockers"]}
    assert FIX in blockers["VLLM_USE_MODELSCOPE"]["fix"]
