"""Our host functions against vLLM's own tests of the C++ that they replace."""

import ast
import inspect
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.version import Version

from ascend_overlay.runner import host_ops
from tests.support.vllm_sdist import sdist_folder

pytestmark = pytest.mark.serving

ROOT = Path(__file__).resolve().parents[1]


def test_vllms_own_tests_pass_unskipped(tmp_path):
    folder = sdist_folder(Version(metadata.version("vllm")).public, "tests/v1/worker/cpu")
    report_path = tmp_path / "report.json"
    # An empty configuration keeps this project's options and conftest files out of the child.
    config = tmp_path / "pytest.ini"
    config.write_text("[pytest]\n")
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("ASCEND_OVERLAY", "PYTEST_"))
    } | {
        # With a GPU in sight, or with this empty, vLLM takes Triton kernels for top-k.
        "CUDA_VISIBLE_DEVICES": "-1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
    }

    child = subprocess.run(
        [
            *(sys.executable, "-m", "pytest", folder, "-q", "-rfEs", "--tb=short"),
            *("-c", config, "--rootdir", folder, "--noconftest", f"--basetemp={tmp_path}/child"),
            *("-p", "tests.support.upstream_plugin", "-p", "no:cacheprovider"),
            f"--host-ops-report={report_path}",
        ],
        cwd=ROOT,
        env=env,
        check=False,
    )

    assert child.returncode == 0
    report = json.loads(report_path.read_text())
    assert {test: end for test, end in report["outcomes"].items() if end != "passed"} == {}
    assert set(report["calls"]) == set(host_ops.__all__)


def test_parameters_are_named_as_in_vllm():
    source = metadata.distribution("vllm").locate_file("vllm/_cpu_ops.py").read_text()
    theirs = {
        node.name: [argument.arg for argument in node.args.args]
        for node in ast.parse(source).body
        if isinstance(node, ast.FunctionDef) and node.name in host_ops.__all__
    }
    ours = {
        name: list(inspect.signature(getattr(host_ops, name)).parameters)
        for name in host_ops.__all__
    }
    assert ours == theirs
