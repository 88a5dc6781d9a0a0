"""`doctor` as users run it, in real environments."""

import json
import sys

import pytest

from ascend_overlay.version_gates.records import supported_releases
from tests.support.processes import BIN, ROOT, command, last_line, run, succeed
from tests.support.real_torch_npu import stand_in_cann, torch_npu_folder, without_cann


def _checks(result):
    answer = json.loads(result.stdout)
    checks = {check["name"]: check for check in answer["checks"]}
    assert answer["ok"] == (not _failures(checks))
    assert result.returncode == (0 if answer["ok"] else 1)
    assert all(check["detail"] and (check["ok"] or check["fix"]) for check in checks.values())
    return checks


def _failures(checks):
    return {name for name, check in checks.items() if not check["ok"]}


def _doctor(*flags, **options):
    return _checks(command("doctor", "--json", *flags, **options))


@pytest.mark.serving
def test_a_host_with_no_sign_of_ascend_serves_on_the_cpu():
    checks = _doctor()
    assert not _failures(checks)
    assert checks["device"]["detail"].startswith("cpu would serve")
    assert "takes cpu (no Ascend device found)" in checks["startup"]["detail"]
    assert {checks[name]["status"] for name in ("driver", "cann", "nnal", "cards")} == {"skipped"}


def test_torch_npu_with_no_cann():
    checks = _doctor(env=without_cann())
    assert _failures(checks) == {"driver", "cann", "nnal"}
    assert "CANN is not installed" in checks["cann"]["detail"]
    assert "autoload breaks `import torch`" in checks["autoload"]["detail"]
    assert "libhccl.so" in checks["autoload"]["detail"]
    assert "TORCH_DEVICE_BACKEND_AUTOLOAD=0" in checks["autoload"]["fix"]


def test_a_simulator_needs_no_cann_and_the_autoload_fix_works():
    chosen = {"ASCEND_OVERLAY_DEVICE": "sim-310p", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    checks = _doctor(env=without_cann() | chosen)
    assert not _failures(checks)
    assert (checks["cann"]["status"], checks["autoload"]["status"]) == ("note", "ok")
    assert "takes sim-310p" in checks["startup"]["detail"]


def test_a_torch_npu_built_for_another_torch():
    checks = _doctor(env=stand_in_cann("310p") | {"PYTHONPATH": torch_npu_folder("2.10.0")})
    assert _failures(checks) == {"driver", "torch-npu"}
    assert "torch-npu 2.10.0 is built for torch 2.10," in checks["torch-npu"]["detail"]
    assert "pip install torch-npu==" in checks["torch-npu"]["fix"]
    assert checks["cards"]["detail"] == "Not tried, because of: torch-npu."


def test_no_vllm_and_then_no_hook(tmp_path):
    succeed(BIN / "uv", "venv", "--python", sys.executable, tmp_path, cwd=tmp_path)
    succeed(BIN / "uv", "pip", "install", "--python", tmp_path / "bin/python", ROOT, cwd=tmp_path)
    doctor = tmp_path / "bin/ascend-overlay", "doctor", "--json"
    checks = _checks(run(*doctor, cwd=tmp_path))
    assert _failures(checks) == {"vllm", "torch"}
    assert checks["vllm"]["detail"] == "vLLM is not installed."
    assert f"pip install vllm=={supported_releases()[-1]}" in checks["vllm"]["fix"]

    (hook,) = tmp_path.glob("lib/python*/site-packages/ascend_overlay.pth")
    hook.unlink()
    checks = _checks(run(*doctor, cwd=tmp_path))
    assert _failures(checks) == {"vllm", "torch", "hook"}
    assert "does not run the hook" in checks["hook"]["detail"]


@pytest.mark.parametrize(
    ("code", "flags", "cause"),
    [
        ("import os; os.write(2, b'bad key'); os.abort()", [], "died of SIGABRT (bad key)"),
        ("import signal; signal.pause()", ["--timeout=2"], "no answer in 2 s"),
        ("__version__ = '2.3.1+cpu'", [], "torch 2.3.1+cpu is installed, and vLLM"),
    ],
)
def test_it_survives_a_broken_torch(write, tmp_path, code, flags, cause):
    write("torch/__init__.py", code)
    checks = _doctor(*flags, env={"PYTHONPATH": tmp_path})
    assert not checks["torch"]["ok"]
    assert cause in checks["torch"]["detail"]
    assert checks["startup"]["status"] == "skipped"


def test_what_only_a_real_start_shows_is_found():
    chosen = {"ASCEND_OVERLAY_DEVICE": "sim-310p", "ASCEND_OVERLAY_SIM_MEMORY_GIB": "lots"}
    checks = _doctor(env=chosen)
    assert _failures(checks) == {"startup"}
    assert "ASCEND_OVERLAY_SIM_MEMORY_GIB is 'lots'" in checks["startup"]["detail"]


def test_people_get_each_failure_with_its_fix(write, tmp_path):
    write("torch/__init__.py", "raise ImportError('no libgomp')")
    result = command("doctor", env={"PYTHONPATH": tmp_path, "VLLM_PLUGINS": "a", "COLUMNS": 200})
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    at = lines.index("failed plugins VLLM_PLUGINS='a' shuts out our platform.")
    assert lines[at + 1] == "Fix: Unset it, or set VLLM_PLUGINS=a,ascend_overlay"
    assert lines[at + 2] == "failed torch `import torch` fails: ImportError: no libgomp."
    assert lines[-1].startswith("Failed: plugins, torch.")
    assert result.returncode == 1


@pytest.mark.full
@pytest.mark.parametrize(("chip", "served_as"), [("310p", "310p"), ("a2", "a2"), ("a3", "a2")])
def test_the_real_torch_npu_over_a_stand_in_cann_would_serve(chip, served_as):
    checks = _doctor(env=stand_in_cann(chip))
    assert not _failures(checks)
    assert checks["cards"]["detail"].endswith(f"served as {served_as}.")
    assert checks["driver"]["status"] == "note"
    assert "takes npu" in checks["startup"]["detail"]


@pytest.mark.parametrize("name", ["doctor", "selftest"])
@pytest.mark.parametrize("seconds", ["0", "nan", "soon"])
def test_a_bad_timeout_is_wrong_usage(name, seconds):
    result = command(name, "--timeout", seconds)
    assert result.returncode == 2
    assert "give seconds, above 0" in result.stderr


def test_the_commands_load_lazily_and_without_torch():
    code = """
        import sys
        import ascend_overlay.cli.main
        lazy = "ascend_overlay.checks" not in sys.modules
        import ascend_overlay.cli.doctor, ascend_overlay.cli.selftest
        print(lazy, {"torch", "vllm"} & set(sys.modules))
    """
    assert last_line(code) == "True set()"
