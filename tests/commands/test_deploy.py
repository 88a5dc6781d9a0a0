"""The container's files, as far as they can be checked with no engine and no cluster.

serving/test_plan_flags.py checks the pod's command line, and test_image.py runs the install steps.
"""

import re

import pytest
import yaml

from ascend_overlay.version_gates.records import supported_releases
from tests.support.processes import ROOT, run, succeed

DEPLOY = ROOT / "deploy"
DEPLOYMENT, SERVICE = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
FLAGS = dict(word.split("=") for word in CONTAINER["args"][3:])


def test_the_service_and_the_probes_reach_the_server():
    labels = POD["metadata"]["labels"]
    assert SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["selector"]["matchLabels"] == labels
    (port,) = CONTAINER["ports"]
    assert port["containerPort"] == int(FLAGS["--port"])
    assert [each["targetPort"] for each in SERVICE["spec"]["ports"]] == [port["name"]]
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        assert CONTAINER[probe]["httpGet"] == {"path": "/health", "port": port["name"]}


def test_the_pod_has_its_cards_and_its_files():
    cards = CONTAINER["resources"]["limits"]["huawei.com/Ascend910"]
    assert cards == int(FLAGS["--tensor-parallel-size"])
    volumes = {each["name"]: each for each in POD["spec"]["volumes"]}
    mounts = {each["mountPath"]: volumes.pop(each["name"]) for each in CONTAINER["volumeMounts"]}
    assert not volumes
    assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert CONTAINER["args"][2].rpartition("/")[0] in mounts
    of_host = {
        path: each["hostPath"]["path"] for path, each in mounts.items() if "hostPath" in each
    }
    assert "/usr/local/Ascend/driver" in of_host
    assert list(of_host) == list(of_host.values())
    assert "command" not in CONTAINER


def test_the_dockerfile_passes_each_setting_of_the_script():
    script, dockerfile = ((DEPLOY / name).read_text() for name in ("install.sh", "Dockerfile"))
    settings = set(re.findall(r"\$\{([A-Z_]+)", script))
    assert settings == set(re.findall(r"^ARG (\w+)", dockerfile.partition("\nFROM ")[2], re.M))
    assert f"VLLM_RELEASE:-{supported_releases()[-1]}}}" in script


def test_the_script_refuses_another_release():
    result = run("sh", DEPLOY / "install.sh", env={"VLLM_RELEASE": "0.9.0"})
    assert result.returncode == 1
    assert "vLLM 0.9.0 is not supported" in result.stderr


@pytest.mark.parametrize("has_nnal", [True, False])
def test_the_entry_point_runs_its_command_only_with_canns_variables(write, tmp_path, has_nnal):
    write("ascend-toolkit/set_env.sh", 'export CANN="given $#"')
    start = "bash", DEPLOY / "entrypoint.sh", "printenv", "CANN", "NNAL"
    env = {"ASCEND_FOLDER": tmp_path}
    if has_nnal:
        write("nnal/atb/set_env.sh", 'export NNAL="$*"')
        assert succeed(*start, env=env) == "given 0\n--cxx_abi=1\n"
    else:
        result = run(*start, env=env)
        assert (result.returncode, result.stdout) == (1, "")
        assert "nnal/atb/set_env.sh" in result.stderr
